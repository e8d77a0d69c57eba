"""An order-like collection, and a seeded mix of writes to it. Needs only PyMongo."""

import random
from datetime import datetime, timedelta
from itertools import batched
from typing import Any, Iterator

from bson import Decimal128, ObjectId
from pymongo import DeleteOne, InsertOne, UpdateOne
from pymongo.collection import Collection

type Document = dict[str, Any]
type Write = InsertOne[Document] | UpdateOne | DeleteOne

ORDER_TYPES = {
    "_id": "text",
    "number": "bigint",
    "status": "text",
    "total": "numeric",
    "created": "timestamptz",
    "updated": "timestamptz",
    "customer": "jsonb",
    "shipping": "jsonb",
    "items": "jsonb",
    "history": "jsonb",
    "tags": "text[]",
}
# The percentage of each kind of write in the mixed backlog.
MIXED_WEIGHTS = {
    "insert": 25,
    "set_status": 15,
    "set_tracking": 15,
    "set_quantity": 15,
    "push_history": 15,
    "push_tag": 5,
    "delete": 10,
}
NESTED_WEIGHTS = {"set_tracking": 1, "set_quantity": 1, "push_history": 1, "push_tag": 1}

START = datetime(2025, 1, 1)
STATUSES = ["paid", "packed", "shipped", "delivered"]
CITIES = ["Lisbon", "Osaka", "Denver", "Nairobi", "Kraków", "São Paulo"]
WRITES_PER_COMMAND = 1000


def make_order_id(number: int) -> ObjectId:
    return ObjectId(f"64000000{number:016x}")


def generate_order(rng: random.Random, number: int) -> Document:
    """Returns an order of about 700 bytes."""
    created = START + timedelta(seconds=number)
    customer_id = rng.randrange(100_000)
    items = [
        {"sku": f"SKU-{rng.randrange(50_000):05}", "quantity": rng.randint(1, 4), "cents": cents}
        for cents in rng.choices(range(199, 20_000), k=rng.randint(1, 5))
    ]
    return {
        "_id": make_order_id(number),
        "number": number,
        "status": "new",
        "total": Decimal128(f"{rng.randrange(199, 200_000)}E-2"),
        "created": created,
        "updated": created,
        "customer": {
            "id": customer_id,
            "name": f"Customer {customer_id}",
            "email": f"customer{customer_id}@example.com",
        },
        "shipping": {
            "method": rng.choice(["standard", "express"]),
            "address": {
                "street": f"{rng.randint(1, 999)} Market Street",
                "city": rng.choice(CITIES),
                "zip": f"{rng.randrange(100_000):05}",
            },
        },
        "items": items,
        "history": [{"status": "new", "at": created}],
        "tags": rng.sample(["web", "mobile", "gift", "repeat"], 2),
    }


def load_orders(collection: Collection, count: int, seed: int = 0) -> None:
    """Replaces the contents of `collection` with the orders numbered 0 to `count` - 1."""
    rng = random.Random(seed)
    collection.drop()
    collection.database.create_collection(collection.name)
    for numbers in batched(range(count), WRITES_PER_COMMAND):
        collection.insert_many([generate_order(rng, number) for number in numbers])


def build_update(rng: random.Random, kind: str, now: datetime) -> Document:
    """Every update sets `updated` to `now`, so that none is a no-op without an event."""
    status = rng.choice(STATUSES)
    tracking = {"carrier": rng.choice(["DHL", "UPS"]), "code": f"{rng.getrandbits(48):012X}"}
    updates: dict[str, Document] = {
        "set_status": {"$set": {"status": status}},
        "set_tracking": {"$set": {"shipping.tracking": tracking, "shipping.method": "express"}},
        "set_quantity": {"$inc": {"items.0.quantity": 1}},
        "push_history": {
            "$set": {"status": status},
            "$push": {"history": {"status": status, "at": now}},
        },
        "push_tag": {"$push": {"tags": rng.choice(["priority", "review", "fragile"])}},
    }
    update = updates[kind]
    return update | {"$set": update.get("$set", {}) | {"updated": now}}


def generate_writes(
    rng: random.Random, numbers: list[int], count: int, weights: dict[str, int], start: datetime
) -> Iterator[Write]:
    """Yields `count` writes to the orders `numbers`, which it keeps up to date."""
    next_number = max(numbers, default=-1) + 1
    for index, kind in enumerate(rng.choices(list(weights), list(weights.values()), k=count)):
        if kind == "insert" or not numbers:
            numbers.append(next_number)
            yield InsertOne(generate_order(rng, next_number))
            next_number += 1
            continue
        position = rng.randrange(len(numbers))
        key = {"_id": make_order_id(numbers[position])}
        if kind == "delete":
            numbers[position] = numbers[-1]
            numbers.pop()
            yield DeleteOne(key)
        else:
            yield UpdateOne(key, build_update(rng, kind, start + timedelta(milliseconds=index)))


def write_order_backlog(
    collection: Collection, event_count: int, weights: dict[str, int] = MIXED_WEIGHTS, seed: int = 0
) -> None:
    """Causes exactly `event_count` change events in `collection`, which load_orders() filled.

    Keys are chosen uniformly. It may be called repeatedly on one collection.
    """
    orders = list(collection.find({}, {"_id": 0, "number": 1, "updated": 1}).sort("_id"))
    numbers = [order["number"] for order in orders]
    start = max((order["updated"] for order in orders), default=START) + timedelta(days=30)
    writes = generate_writes(random.Random(seed), numbers, event_count, weights, start)
    for batch in batched(writes, WRITES_PER_COMMAND):
        collection.bulk_write(list(batch))
