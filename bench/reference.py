"""The reference document as a table, and the check that a table equals a collection."""

from datetime import timezone
from typing import Any

from bson import Decimal128, ObjectId
from pymongo.collection import Collection

from support import Session

TYPES = {
    "_id": "text",
    "n": "integer",
    "visits": "bigint",
    "name": "text",
    "email": "text",
    "price": "numeric",
    "score": "float8",
    "active": "boolean",
    "created": "timestamptz",
    "tags": "text[]",
    "address": "jsonb",
    "items": "jsonb",
}
# mongo_fdw reads no decimal and no jsonb, and requires type name for _id.
MONGO_FDW_TYPES = {
    name: {"_id": "name", "address": "json", "items": "json"}.get(name, type_name)
    for name, type_name in TYPES.items()
    if name != "price"
}


def format_columns(types: dict[str, str]) -> str:
    return ", ".join(f"{name} {type_name}" for name, type_name in types.items())


def format_id(number: str) -> str:
    """Returns the SQL expression for the _id of reference document `number`."""
    return f"'65000000' || lpad(to_hex({number}), 16, '0')"


def assert_equal(actual: Any, expected: Any) -> None:
    if actual != expected:
        raise AssertionError(f"wrong result: got {actual!r:.500}, expected {expected!r:.500}")


def document_to_row(document: dict[str, Any]) -> tuple[Any, ...]:
    converters = {
        "_id": str,
        "price": Decimal128.to_decimal,
        "created": lambda timestamp: timestamp.replace(tzinfo=timezone.utc),
    }
    return tuple(converters.get(name, lambda value: value)(document[name]) for name in TYPES)


def assert_table_matches(pg: Session, table: str, collection: Collection) -> None:
    """Compares totals over all rows, and every value of a sample."""
    terms = {"count": 1, "n": "$n", "visits": {"$toDecimal": "$visits"}}
    totals = {"_id": "all"} | {name: {"$sum": term} for name, term in terms.items()}
    (sums,) = collection.aggregate([{"$group": totals}])
    assert_equal(
        pg.execute_sql(f"SELECT count(*), sum(n), sum(visits) FROM {table}"),
        [(sums["count"], sums["n"], sums["visits"].to_decimal())],
    )
    keys = [
        row[0] for row in pg.execute_sql(f"SELECT _id FROM {table} WHERE n % 997 = 0 LIMIT 500")
    ]
    documents = collection.find({"_id": {"$in": list(map(ObjectId, keys))}}).sort("_id")
    rows = pg.execute_sql(
        f"SELECT {', '.join(TYPES)} FROM {table} WHERE _id = ANY(%s) ORDER BY n", keys
    )
    assert_equal(rows, list(map(document_to_row, documents)))
