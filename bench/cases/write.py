"""Writing to MongoDB: through a foreign table, and by an outbound sync."""

import time

from bson import CodecOptions
from bson.raw_bson import RawBSONDocument

from support.mongodb import get_tool_path
from support.workspace import run

from ..environment import Environment, Results
from ..reference import assert_equal, assert_table_matches, format_id
from ..report import case

# mongo_fdw makes a round trip per row.
MONGO_FDW_ROWS = 2000


def create_local_rows(environment: Environment, count: int) -> None:
    environment.create_foreign_table("source", environment.get_reference_collection(count))
    environment.pg.execute_sql(
        "CREATE TABLE rows AS TABLE source; ALTER TABLE rows ADD PRIMARY KEY (_id)"
    )
    environment.pg.execute_sql("VACUUM ANALYZE rows")


@case("INSERT ... SELECT", "mongorestore", threshold=0.8, goal=1.5)
def insert(environment: Environment) -> Results:
    collection, count = environment.mongo.written, environment.sizes.events
    create_local_rows(environment, count)
    environment.create_foreign_table("sink", collection)
    environment.create_mongo_fdw_table(collection)
    dump = environment.pg.server.directory / "documents.bson"
    with dump.open("wb") as file:
        raw = environment.get_reference_collection(count).with_options(
            CodecOptions(RawBSONDocument)
        )
        file.writelines(document.raw for document in raw.find())

    def measure_product() -> float:
        environment.generate_documents(collection, 0)
        rate = count / environment.time_statements("INSERT INTO sink TABLE rows")
        assert_table_matches(environment.pg, "rows", collection)
        return rate

    def measure_baseline() -> float:
        environment.generate_documents(collection, 0)
        namespace = [f"--db={environment.mongo.name}", f"--collection={collection.name}"]
        restore = get_tool_path("mongorestore")
        environment.flush_to_disk()
        started = time.perf_counter()
        run([restore, f"--host={environment.deployment.hosts}", *namespace, dump])
        rate = count / (time.perf_counter() - started)
        assert_equal(collection.count_documents({}), count)
        return rate

    def measure_mongo_fdw() -> float:
        environment.generate_documents(collection, 0)
        names = "n, visits, name, email, score, active, created, tags, address, items"
        statement = f"INSERT INTO peer ({names}) SELECT {names} FROM rows LIMIT {MONGO_FDW_ROWS}"
        return min(count, MONGO_FDW_ROWS) / environment.time_statements(statement)

    return environment.compare_medians(measure_product, measure_baseline, measure_mongo_fdw)


@case("UPDATE", "baseline bulk updates by key", threshold=0.6, goal=0.9)
def update(environment: Environment) -> Results:
    count = environment.sizes.events // 2
    collection = environment.generate_documents(environment.mongo.written, count)
    environment.create_foreign_table("sink", collection)

    def measure_product() -> float:
        collection.update_many({}, {"$set": {"visits": -1}})
        rate = count / environment.time_statements("UPDATE sink SET visits = visits + n + 1")
        assert_equal(collection.count_documents({"$expr": {"$eq": ["$visits", "$n"]}}), count)
        return rate

    return environment.compare_medians(
        measure_product, lambda: environment.run_baseline("update", collection, count)
    )


@case("DELETE", "baseline deletes by $in of 5,000 keys", threshold=0.6, goal=0.9)
def delete(environment: Environment) -> Results:
    collection, count = environment.mongo.written, environment.sizes.events // 2
    environment.create_foreign_table("sink", collection)

    def measure_product() -> float:
        environment.generate_documents(collection, count)
        rate = count / environment.time_statements("DELETE FROM sink")
        assert_equal(collection.count_documents({}), 0)
        return rate

    return environment.compare_medians(
        measure_product,
        lambda: environment.run_baseline(
            "delete", environment.generate_documents(collection, count), count
        ),
    )


def measure_outbound_backlog(environment: Environment, transaction_rows: int) -> Results:
    """Updates each row once, in transactions of `transaction_rows` rows."""
    count = environment.sizes.events // 2
    create_local_rows(environment, count)
    collection = environment.generate_documents(environment.mongo.written, 0)
    environment.create_foreign_table("sink", collection, primary_key="_id")
    environment.time_sync_table("rows", "public.sink")
    environment.pause_sync()
    baseline_collection = environment.generate_documents(environment.mongo.baseline, count)

    def measure_product() -> float:
        environment.pg.execute_sql("SET synchronous_commit = off")
        environment.pg.execute_sql(
            f"DO $$ BEGIN FOR i IN 0..{count - 1} BY {transaction_rows} LOOP"
            f" UPDATE rows SET visits = visits + 1 WHERE _id >= {format_id('i')}"
            f" AND _id < {format_id(f'i + {transaction_rows}')}; COMMIT; END LOOP; END $$"
        )
        environment.pg.execute_sql("RESET synchronous_commit")
        rate = count / environment.time_catch_up()
        environment.pause_sync()
        assert_table_matches(environment.pg, "rows", collection)
        return rate

    def measure_baseline() -> float:
        baseline_collection.update_many({}, {"$inc": {"visits": 1}})
        return environment.run_baseline("upsert", baseline_collection, count)

    return environment.compare_medians(measure_product, measure_baseline)


@case("Outbound backlog, 10-row transactions", "bulk upserts by key", threshold=1.5, goal=2.5)
def outbound(environment: Environment) -> Results:
    return measure_outbound_backlog(environment, 10)


@case("Outbound backlog, one transaction", "bulk upserts by key", threshold=1.5, goal=2.5)
def outbound_large(environment: Environment) -> Results:
    return measure_outbound_backlog(environment, environment.sizes.events // 2)
