"""The initial snapshot of a large collection."""

from ..environment import Environment, Results
from ..reference import MONGO_FDW_TYPES, assert_table_matches, format_columns
from ..report import case


@case("Snapshot into a keyed table", "COPY BINARY into the same", threshold=1.9, goal=3)
def snapshot_keyed(environment: Environment) -> Results:
    collection, count = environment.get_reference_collection(), environment.sizes.documents
    environment.create_foreign_table("source", collection)
    environment.create_mongo_fdw_table(collection)
    environment.pg.execute_sql("CREATE UNLOGGED TABLE rows AS TABLE source")
    load = environment.prepare_copy_baseline("rows")
    environment.pg.execute_sql("DROP TABLE rows")

    def measure_product() -> float:
        rate = count / environment.time_sync_table("source", "public.copy")
        assert_table_matches(environment.pg, "copy", collection)
        environment.drop_sync()
        return rate

    def measure_mongo_fdw() -> float:
        environment.pg.execute_sql(
            f"CREATE TABLE peer_copy ({format_columns(MONGO_FDW_TYPES)}, PRIMARY KEY (_id))"
        )
        rate = count / environment.time_statements("INSERT INTO peer_copy TABLE peer")
        environment.pg.execute_sql("DROP TABLE peer_copy")
        return rate

    return environment.compare_medians(measure_product, lambda: count / load(), measure_mongo_fdw)
