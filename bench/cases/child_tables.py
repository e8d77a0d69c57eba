"""Backlogs on a parent table and its child table."""

import itertools

from ..environment import Environment, Results
from ..orders import ORDER_TYPES, load_orders, write_order_backlog
from ..reference import assert_equal, format_columns
from ..report import case

ITEM_COLUMNS = """_id text, item_index integer OPTIONS (metadata 'array_index'),
    sku text OPTIONS (field 'items.sku'), quantity bigint OPTIONS (field 'items.quantity'),
    cents bigint OPTIONS (field 'items.cents')"""

# The baseline skips the updates that leave the array unchanged, as a careful user's would.
CREATE_TRIGGERS = """
    CREATE TABLE trigger_items (LIKE copy_items INCLUDING ALL);
    INSERT INTO trigger_items TABLE copy_items;
    CREATE FUNCTION maintain_items() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF TG_OP <> 'INSERT' THEN
            DELETE FROM public.trigger_items WHERE _id = OLD._id;
        END IF;
        IF TG_OP <> 'DELETE' THEN
            INSERT INTO public.trigger_items
            SELECT NEW._id, n - 1, item ->> 'sku', (item -> 'quantity')::bigint,
                (item -> 'cents')::bigint
            FROM jsonb_array_elements(NEW.items) WITH ORDINALITY AS elements (item, n);
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER on_update AFTER UPDATE ON trigger_orders FOR EACH ROW
        WHEN (OLD.items IS DISTINCT FROM NEW.items) EXECUTE FUNCTION maintain_items();
    CREATE TRIGGER on_insert_or_delete AFTER INSERT OR DELETE ON trigger_orders FOR EACH ROW
        EXECUTE FUNCTION maintain_items();
    ALTER TABLE trigger_orders
        ENABLE ALWAYS TRIGGER on_update, ENABLE ALWAYS TRIGGER on_insert_or_delete"""


@case("Parent and child tables, backlog", "parent table with a trigger", threshold=2, goal=4)
def child_backlog(environment: Environment) -> Results:
    pg, collection = environment.pg, environment.mongo.orders
    load_orders(collection, environment.sizes.documents)
    source = {"database": collection.database.name, "collection": collection.name}
    pg.create_foreign_table("orders", format_columns(ORDER_TYPES), **source)
    pg.create_foreign_table("items", ITEM_COLUMNS, unwind_paths="items", **source)
    pg.execute_sql("""
        SELECT mongo_cdc.sync_table('orders', 'public.copy', 'bench');
        SELECT mongo_cdc.sync_table('items', 'public.copy_items', 'bench');
        SELECT mongo_cdc.sync_table('orders', 'public.trigger_orders', 'baseline')""")
    for name in "bench", "baseline":
        pg.execute_sql("SELECT mongo_cdc.wait(%s)", name)
        pg.execute_sql("SELECT mongo_cdc.pause(%s)", name)
    pg.execute_sql(CREATE_TRIGGERS)
    seeds = itertools.count()

    def create_backlog() -> None:
        write_order_backlog(collection, environment.sizes.events, seed=next(seeds))

    def measure_rate(name: str, child_table: str) -> float:
        seconds = environment.time_statements(
            f"SELECT mongo_cdc.resume('{name}')", f"SELECT mongo_cdc.wait('{name}')"
        )
        pg.execute_sql("SELECT mongo_cdc.pause(%s)", name)
        checksum = "SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {} t"
        assert_equal(*(pg.execute_sql(checksum.format(t)) for t in (child_table, "items")))
        return environment.sizes.events / seconds

    return environment.compare_medians(
        lambda: measure_rate("bench", "copy_items"),
        lambda: measure_rate("baseline", "trigger_items"),
        None,
        create_backlog,
    )
