"""Helpers for the tests of syncs to MongoDB."""

from .checks import wait_until

ID_COLUMN = "id integer OPTIONS (field '_id')"


def create_tables(pg):
    """Creates the source table "src" and the foreign table "dst"."""
    pg.execute_sql("CREATE TABLE src (id integer PRIMARY KEY, n integer, s text)")
    pg.create_foreign_table("dst", f"{ID_COLUMN}, n integer, s text", sink_retry_interval="20ms")


def connect_and_create_tables(server, deployment, mongo):
    """Returns a session on a new `server`, with the extension, "src" (id, s) and "dst"."""
    pg = server.connect()
    pg.execute_sql(
        "CREATE EXTENSION mongo_cdc_fdw; CREATE TABLE src (id integer PRIMARY KEY, s text)"
    )
    pg.create_server("mongo", uri=deployment.uri, default_database=mongo.name)
    pg.create_foreign_table("dst", f"{ID_COLUMN}, s text")
    return pg


def start_sync(pg, source="src", target="dst", name=None, **options):
    pg.execute_sql("SELECT mongo_cdc.sync_table(%s, %s, %s, %s)", source, target, name, options)
    wait_for_sync(pg, name or target)


def wait_for_sync(pg, name="dst"):
    pg.execute_sql("SELECT mongo_cdc.wait(%s, '60 s')", name)


def assert_tables_equal(pg, columns="*"):
    wait_for_sync(pg)
    query = f"SELECT {columns} FROM %s ORDER BY 1"
    assert pg.execute_sql(query % "dst") == pg.execute_sql(query % "src")


def pause_sync(pg):
    pg.execute_sql("SELECT mongo_cdc.pause('dst')")
    wait_until(lambda: pg.fetch_value("SELECT pid IS NULL FROM mongo_cdc.status"))


def resume_sync(pg):
    pg.execute_sql("SELECT mongo_cdc.resume('dst')")


def get_slots(pg, expression="slot_name"):
    return pg.fetch_column(
        f"SELECT {expression} FROM pg_replication_slots WHERE database = current_database()"
    )


def get_differences(pg):
    return pg.execute_sql("SELECT _id, problem FROM mongo_cdc.verify('dst') ORDER BY 1")
