"""Syncs a MongoDB database into a temporary PostgreSQL server. "make demo" calls this."""

import getpass
import os
import re
import signal
import subprocess
import sys
from datetime import datetime
from urllib.parse import unquote

import psycopg2
from bson import Decimal128
from pymongo.database import Database

from support import Installation, MongoDB, PostgreSQL, Session, SetupError, Workspace

# The credentials end at the last "@" before the options, so an unescaped password is still found.
URI = re.compile(
    r"(?P<scheme>mongodb(\+srv)?://)((?P<credentials>((?!\?\w+=).)*)@)?"
    r"(?P<rest>[^/?]+(/(?P<database>[^?]*))?(\?.*)?)",
    re.IGNORECASE,
)
USAGE = "Usage: make demo URI='mongodb://user:password@host/' DATABASE=name"
ORDERS = "SELECT _id, customer, status, total, tags, placed FROM store.orders ORDER BY _id"
ORDER_ITEMS = {
    1: [("Kettle", 1, "39.90"), ("Atlas of Rivers", 6, "15.00")],
    2: [("Atlas of Rivers", 1, "15.00")],
    3: [("Atlas of Rivers", 3, "15.00"), ("Gift wrap", 1, "3.25")],
    4: [("Atlas of Rivers", 20, "15.00"), ("Express delivery", 1, "10.00")],
}


def print_heading(text: str) -> None:
    print(f"\n\033[1m{text}\033[0m" if sys.stdout.isatty() else f"\n{text}", flush=True)


def run_psql(pg: Session, *arguments: str) -> int:
    command = [str(pg.server.bindir / "psql"), "--no-psqlrc", *arguments]
    return subprocess.call(command, env=pg.server.get_client_environment(pg.database))


def show_statement(pg: Session, statement: str, *parameters: str) -> None:
    """Prints a statement and its result as psql does."""
    text = pg.cursor().mogrify(statement, parameters or None).decode()
    print(f"demo=# {text};", flush=True)
    if run_psql(pg, "--quiet", "--pset=pager=off", "--pset=footer=off", "--command", text) != 0:
        raise SetupError("The demo stopped because the statement failed.")


def insert_sample_data(store: Database) -> None:
    store.customers.insert_many(
        [
            {"_id": "ada", "name": "Ada Moreau", "address": {"city": "Lyon", "zip": "69002"}},
            {"_id": "ben", "name": "Ben Okafor", "address": {"city": "Leeds", "zip": "LS1 4AP"}},
            {"_id": "chi", "name": "Chi Nguyễn", "address": {"city": "Huế", "zip": "530000"}},
        ]
    )
    store.products.insert_many(
        [
            build_product("Kettle", "39.90", "Lyon", "kitchen", "gift"),
            build_product("Atlas of Rivers", "15.00", "Leeds", "books"),
        ]
    )
    store.orders.insert_many(
        [
            build_order(1, "ada", "shipped", "129.90", "gift"),
            build_order(2, "ben", "new", "15.00", "books", "express"),
            build_order(3, "ada", "new", "48.25", "books"),
        ]
    )


def build_product(name: str, price: str, city: str, *tags: str) -> dict[str, object]:
    cost = {"amount": Decimal128(price), "currency": "EUR"}
    return {"name": name, "tags": tags, "price": cost, "maker": {"city": city}}


def build_order(
    number: int, customer: str, status: str, total: str, *tags: str
) -> dict[str, object]:
    return {
        "_id": number,
        "customer": customer,
        "status": status,
        "total": Decimal128(total),
        "tags": tags,
        "placed": datetime(2025, 3, number, 9, 30),
        "items": [
            {"product": product, "quantity": quantity, "price": Decimal128(price)}
            for product, quantity, price in ORDER_ITEMS[number]
        ],
    }


def run_walkthrough(pg: Session, deployment: MongoDB) -> None:
    store = deployment.client.store
    insert_sample_data(store)
    pg.create_server("shop", uri=deployment.uri, default_database="store")

    print_heading('1. MongoDB has a database "store". One call copies it into typed tables.')
    show_statement(
        pg,
        """SELECT mongo_cdc.sync_database('shop', 'store', options => '{"max_unwind_depth": 1}')""",
    )
    show_statement(pg, "SELECT mongo_cdc.wait('store')")
    show_statement(pg, ORDERS)

    print_heading(
        "2. In MongoDB, order 2 ships, order 3 is deleted and order 4 arrives. The rows follow."
    )
    store.orders.update_one({"_id": 2}, {"$set": {"status": "shipped"}})
    store.orders.delete_one({"_id": 3})
    store.orders.insert_one(build_order(4, "chi", "new", "310.00", "express"))
    pg.execute_sql("SELECT mongo_cdc.wait('store')")
    show_statement(pg, ORDERS)

    print_heading('3. Order 1 gets a field "rating", which no document had. It becomes a column.')
    store.orders.update_one({"_id": 1}, {"$set": {"rating": 4.5}})
    pg.execute_sql("SELECT mongo_cdc.wait('store')")
    show_statement(
        pg, "SELECT _id, status, rating, pg_typeof(rating) FROM store.orders ORDER BY _id"
    )

    print_heading('4. The array "items" is a child table, which changes together with its order.')
    store.orders.update_one(
        {"_id": 2},
        {
            "$push": {
                "items": {"product": "Gift wrap", "quantity": 1, "price": Decimal128("3.25")}
            },
            "$inc": {"total": Decimal128("3.25")},
        },
    )
    pg.execute_sql("SELECT mongo_cdc.wait('store')")
    show_statement(
        pg,
        "SELECT _id, customer, total, product, quantity, quantity * price AS amount\n"
        "       FROM store.orders JOIN store.orders__items USING (_id)\n"
        "       ORDER BY _id, items_index",
    )

    print_heading("5. They are ordinary tables: join them, index them, build views on them.")
    show_statement(
        pg,
        "SELECT name, address ->> 'city' AS city, sum(total)\n"
        "       FROM store.orders JOIN store.customers c ON c._id = customer\n"
        "       GROUP BY 1, 2 ORDER BY 1",
    )
    show_statement(pg, "SELECT name, state, consistent, lag FROM mongo_cdc.status")
    print_heading(f"MongoDB is at {deployment.uri}. To change a document from psql:")
    print(
        "SELECT mongo_cdc.command('shop', 'store',"
        """ '{"insert": "orders", "documents": [{"_id": 5, "status": "new"}]}');"""
    )


def split_credentials(uri: str, database: str) -> tuple[str, dict[str, str], str]:
    """Returns `uri` without credentials, the user mapping's options, and the database name."""
    parts = URI.fullmatch(uri.strip())
    if not parts:
        raise SetupError(f"URI must start with mongodb:// or mongodb+srv://.\n{USAGE}")
    database = database.strip() or unquote(parts["database"] or "")
    if not database:
        raise SetupError(f"DATABASE is required if URI names no database.\n{USAGE}")
    mapping = {}
    if parts["credentials"]:
        username, _, password = map(unquote, parts["credentials"].partition(":"))
        if not password and sys.stdin.isatty():
            password = getpass.getpass(f"MongoDB password for {username}: ")
        mapping = {"username": username, "password": password}
    return parts["scheme"].lower() + parts["rest"], mapping, database


def sync_user_database(pg: Session, uri: str, mapping: dict[str, str], database: str) -> None:
    pg.create_server("mine", mapping, uri=uri)
    print_heading(f'Copying "{database}". MongoDB is only read.')
    show_statement(pg, "SELECT mongo_cdc.sync_database('mine', %s, name => 'mine')", database)
    show_statement(pg, "SELECT mongo_cdc.wait('mine')")
    show_statement(pg, "TABLE mongo_cdc.targets")


def main() -> None:
    uri, database = os.environ.pop("DEMO_URI", ""), os.environ.pop("DEMO_DATABASE", "")
    user_source = split_credentials(uri, database) if uri else None
    with Workspace(detached=True) as workspace:
        print_heading("Starting temporary servers.")
        # A statement that fails is not logged, because CREATE USER MAPPING contains the password.
        postgres = PostgreSQL(Installation(workspace), log_min_error_statement="panic")
        pg = postgres.create_database("demo")
        pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        if user_source:
            sync_user_database(pg, *user_source)
        else:
            run_walkthrough(pg, MongoDB.replica_set(workspace))
        if sys.stdin.isatty() and sys.stdout.isatty():
            print_heading(
                "The sync is still running. \\q stops the servers and removes their files."
            )
            signal.signal(signal.SIGINT, lambda *_: None)  # psql handles Ctrl-C.
            run_psql(pg)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
    except psycopg2.Error as error:
        error_parts = error.diag.message_primary, error.diag.message_detail, error.diag.message_hint
        sys.exit("\n".join(filter(None, error_parts)) or str(error))
    except KeyboardInterrupt:
        sys.exit(130)
