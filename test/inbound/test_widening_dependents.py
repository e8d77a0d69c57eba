"""Widening a column recreates the objects that depend on it, or names the one that blocks it."""

import re
from decimal import Decimal

import pytest

from support import raises, wait_until
from support.inbound import wait_for_sync

ROW_COUNT = 20
FRACTION = {"_id": 100, "amount": 0.5, "tag": "fraction"}


def start_sync(pg, mongo, schema="public"):
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, %s, '.*', %s)", mongo.name, schema, schema
    )
    wait_for_sync(pg, schema)


def insert_items(mongo):
    mongo.items.insert_many(
        {"_id": n, "amount": n, "tag": f"t{n}"} for n in range(1, ROW_COUNT + 1)
    )


def request_widening(mongo):
    mongo.items.insert_one(FRACTION)


def widen_amount(pg, mongo):
    request_widening(mongo)
    wait_for_sync(pg, "public")


def wait_for_blocker(pg, blocker):
    """Returns the detail of the row of `alerts` that names `blocker`."""
    query = "SELECT detail FROM mongo_cdc.alerts WHERE strpos(detail, %s) > 0"
    wait_until(lambda: pg.fetch_column(query, blocker))
    return pg.fetch_value(query, blocker)


def get_amount_type(pg):
    return pg.fetch_value("SELECT pg_typeof(amount)::text FROM items LIMIT 1")


def is_postgresql_18(pg):
    return int(pg.fetch_value("SHOW server_version_num")) >= 180000


def dump_schema(pg, schema):
    """Returns the lines of the DDL of `schema`, without the schema's name."""
    dump = pg.server.run("pg_dump", "--schema-only", f"--schema={schema}", pg.database)
    return [
        line.replace(schema, "schema")
        for line in dump.splitlines()
        if line and not line.startswith(("--", "\\"))
    ]


@pytest.fixture
def roles(pg, database_name):
    """The names of three roles with no privileges."""
    names = {name: f"{database_name}_{name}" for name in ("owner", "analyst", "guest")}
    for name in names.values():
        pg.execute_sql(f"CREATE ROLE {name} LOGIN")
    return names


@pytest.fixture
def items(pg, mongo):
    """Syncs the collection "items" to a table whose column "amount" is a bigint."""
    insert_items(mongo)
    start_sync(pg, mongo)


VALUE_DEPENDENTS = """
    GRANT USAGE ON SCHEMA {schema} TO PUBLIC;
    ALTER TABLE items ALTER amount SET DEFAULT 7, ALTER amount SET STATISTICS 50,
        ALTER amount SET (n_distinct = -1);
    COMMENT ON COLUMN items.amount IS 'it''s 100% of the price';
    GRANT SELECT ON items TO {owner};
    GRANT SELECT (amount) ON items TO {analyst} WITH GRANT OPTION;
    SET ROLE {analyst}; GRANT SELECT (amount) ON items TO {guest}; RESET ROLE;

    CREATE INDEX plain ON items (amount DESC NULLS LAST, tag) WITH (fillfactor = 70);
    CREATE INDEX partial ON items (tag) WHERE amount > 5;
    CREATE INDEX "Expression; index" ON items ((amount * 2), abs(amount));
    CREATE INDEX covering ON items (tag) INCLUDE (amount);
    CREATE INDEX hashed ON items USING hash (amount);
    CREATE UNIQUE INDEX unique_index ON items (amount, _id) NULLS NOT DISTINCT;
    ALTER INDEX "Expression; index" ALTER COLUMN 1 SET STATISTICS 20;
    COMMENT ON INDEX partial IS 'index';
    ALTER TABLE items CLUSTER ON plain, ADD CONSTRAINT unique_amount UNIQUE (amount),
        ADD CONSTRAINT positive CHECK (amount > 0 AND tag <> 'amount'),
        ADD CONSTRAINT unvalidated CHECK (amount < 1000) NOT VALID;
    COMMENT ON CONSTRAINT unique_amount ON items IS 'unique';
    COMMENT ON INDEX unique_amount IS 'index of a constraint';
    COMMENT ON CONSTRAINT positive ON items IS 'check';

    CREATE TABLE prices (amount numeric PRIMARY KEY);
    INSERT INTO prices SELECT generate_series(1, 20) UNION SELECT 0.5;
    ALTER TABLE items ADD CONSTRAINT outgoing FOREIGN KEY (amount) REFERENCES prices;
    CREATE TABLE orders (amount bigint REFERENCES items (amount) ON DELETE SET NULL (amount));
    CREATE TABLE archive (amount integer) PARTITION BY LIST (amount);
    CREATE TABLE archive_rest PARTITION OF archive DEFAULT;
    ALTER TABLE {archive} ADD FOREIGN KEY (amount) REFERENCES items (amount);
    INSERT INTO orders VALUES (3); INSERT INTO archive VALUES (4);
    COMMENT ON CONSTRAINT orders_amount_fkey ON orders IS 'foreign key';

    CREATE FUNCTION pass_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE TRIGGER conditional BEFORE INSERT ON items FOR EACH ROW WHEN (NEW.amount > 3)
        EXECUTE FUNCTION pass_row();
    CREATE TRIGGER of_column AFTER UPDATE OF amount ON items EXECUTE FUNCTION pass_row('x');
    ALTER TABLE items ENABLE ALWAYS TRIGGER conditional, DISABLE TRIGGER of_column;
    COMMENT ON TRIGGER conditional ON items IS 'trigger';
    CREATE POLICY small ON items AS RESTRICTIVE FOR UPDATE TO {analyst}, {guest}
        USING (amount < 10) WITH CHECK (amount < 20);
    COMMENT ON POLICY small ON items IS 'policy';
    CREATE STATISTICS correlated (ndistinct) ON amount, tag FROM items;
    ALTER STATISTICS correlated OWNER TO {analyst};
    ALTER STATISTICS correlated SET STATISTICS 30;
    COMMENT ON STATISTICS correlated IS 'statistics';
    CREATE FUNCTION total() RETURNS numeric RETURN (SELECT sum(amount) FROM items);
    REVOKE ALL ON FUNCTION total FROM PUBLIC;

    CREATE VIEW inner_view ("Key", amount) WITH (security_barrier) AS
        SELECT _id, amount FROM items WHERE amount > 0 WITH LOCAL CHECK OPTION;
    CREATE VIEW middle_view WITH (security_invoker) AS SELECT "Key" FROM inner_view;
    CREATE VIEW outer_view AS
        SELECT i.amount, v FROM items i JOIN inner_view v USING (amount), middle_view;
    ALTER VIEW inner_view OWNER TO {owner};
    ALTER VIEW inner_view ALTER amount SET DEFAULT 1;
    GRANT SELECT, UPDATE (amount) ON inner_view TO {analyst} WITH GRANT OPTION;
    SET ROLE {analyst}; GRANT SELECT, UPDATE (amount) ON inner_view TO {guest}; RESET ROLE;
    REVOKE DELETE ON inner_view FROM {owner};
    GRANT SELECT ON outer_view TO PUBLIC;
    COMMENT ON VIEW inner_view IS 'view';
    COMMENT ON COLUMN inner_view."Key" IS 'view column';
    CREATE TRIGGER on_view INSTEAD OF INSERT ON outer_view FOR EACH ROW EXECUTE FUNCTION pass_row();
    CREATE RULE on_view AS ON DELETE TO outer_view DO INSTEAD DELETE FROM orders;
    CREATE RULE on_table AS ON DELETE TO orders DO ALSO SELECT amount FROM items;
    ALTER TABLE orders DISABLE RULE on_table;
    COMMENT ON RULE on_view ON outer_view IS 'rule';
    CREATE POLICY through_view ON orders USING (EXISTS (SELECT FROM middle_view));
    ALTER DEFAULT PRIVILEGES IN SCHEMA {schema} GRANT ALL ON TABLES TO {guest};
"""

KEY_DEPENDENTS = """
    ALTER TABLE items REPLICA IDENTITY USING INDEX items_pkey, CLUSTER ON items_pkey;
    CREATE TABLE notes (item bigint REFERENCES items ON DELETE CASCADE);
    INSERT INTO notes VALUES (1);
    CREATE VIEW grouped AS SELECT _id, tag, count(*) FROM items GROUP BY _id;
"""

# The columns of the partition "high" have other attribute numbers than its parent's.
PARTITIONED_TABLE = """
    CREATE TABLE items (_id bigint PRIMARY KEY, amount bigint, tag text, _extra jsonb)
        PARTITION BY RANGE (_id);
    CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (10) PARTITION BY HASH (_id);
    CREATE TABLE low_leaf PARTITION OF low FOR VALUES WITH (MODULUS 1, REMAINDER 0);
    CREATE TABLE high (_extra jsonb, tag text, amount bigint, _id bigint NOT NULL);
    ALTER TABLE items ATTACH PARTITION high DEFAULT;
"""

PARTITION_DEPENDENTS = """
    ALTER TABLE items ALTER amount SET DEFAULT 3, ADD UNIQUE (_id, amount), ADD CHECK (amount > 0);
    ALTER TABLE low ALTER amount SET NOT NULL;
    ALTER TABLE high ALTER amount SET DEFAULT 4, ADD CHECK (amount < 100);
    COMMENT ON COLUMN high.amount IS 'column of a partition';
    CREATE INDEX partial ON items (amount) WHERE amount > 3;
    CREATE INDEX incomplete ON ONLY items (tag, amount);
    CREATE INDEX local ON low_leaf (abs(amount));
    CREATE FUNCTION pass_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE TRIGGER conditional BEFORE INSERT ON items FOR EACH ROW WHEN (NEW.amount > 3)
        EXECUTE FUNCTION pass_row();
    ALTER TABLE high DISABLE TRIGGER conditional;
    CREATE VIEW amounts AS SELECT amount FROM low_leaf UNION SELECT amount FROM items;
"""


@pytest.mark.parametrize(
    "table_ddl, dependents_ddl, document",
    [
        pytest.param("", VALUE_DEPENDENTS, FRACTION, id="value"),
        pytest.param("", KEY_DEPENDENTS, FRACTION | {"_id": 0.5, "amount": 100}, id="key"),
        pytest.param(PARTITIONED_TABLE, PARTITION_DEPENDENTS, FRACTION, id="partitioned"),
    ],
)
def test_recreated_dependents_equal_those_created_after_widening(
    pg, mongo, roles, table_ddl, dependents_ddl, document
):
    # Before PostgreSQL 18, a partitioned table cannot have a foreign key to a target.
    names = roles | {"archive": "archive" if is_postgresql_18(pg) else "archive_rest"}

    def run_ddl(schema, ddl):
        statements = ddl.format(schema=schema, **names)
        pg.execute_sql(f"SET search_path = {schema}; {statements}; RESET search_path")

    insert_items(mongo)
    for schema in ("actual", "expected"):
        run_ddl(schema, "CREATE SCHEMA {schema};" + table_ddl)
        start_sync(pg, mongo, schema)
    run_ddl("actual", dependents_ddl)

    mongo.items.insert_one(document)
    pg.execute_sql("SELECT mongo_cdc.wait('actual'), mongo_cdc.wait('expected')")
    run_ddl("expected", dependents_ddl)
    assert dump_schema(pg, "actual") == dump_schema(pg, "expected")
    assert pg.execute_sql("SELECT _id, amount FROM actual.items WHERE tag = 'fraction'") == [
        (document["_id"], document["amount"])
    ]
    pg.execute_sql("CREATE EXTENSION amcheck")
    pg.execute_sql(
        "SELECT bt_index_check(oid, true) FROM pg_class"
        " WHERE relnamespace = 'actual'::regnamespace AND relkind = 'i' AND relname <> 'hashed'"
    )


def test_view_and_policy_apply_to_widened_values(pg, mongo, items, roles):
    pg.execute_sql(
        "CREATE VIEW totals WITH (security_invoker) AS SELECT sum(amount) FROM items;"
        "CREATE POLICY small ON items USING (amount < 3);"
        "ALTER TABLE items ENABLE ROW LEVEL SECURITY;"
        "GRANT SELECT (amount) ON items TO {guest}; GRANT SELECT ON totals TO {guest}".format(
            **roles
        )
    )
    with pg.open_session(roles["guest"]) as guest:
        guest.execute_sql("PREPARE total AS TABLE totals")
        assert guest.fetch_value("EXECUTE total") == 3
        widen_amount(pg, mongo)
        assert guest.fetch_value("EXECUTE total") == Decimal("3.5")


def test_publication_keeps_column_list_and_row_filter(pg, mongo, items):
    pg.execute_sql(
        "CREATE PUBLICATION filtered FOR TABLE items (_id, amount) WHERE (amount > 2)"
        " WITH (publish = 'insert')"
    )
    widen_amount(pg, mongo)
    assert pg.execute_sql("SELECT attnames::text, rowfilter FROM pg_publication_tables") == [
        ("{_id,amount}", "(amount > (2)::numeric)")
    ]


def test_generated_columns_are_recomputed_without_rewrite(pg, mongo, items):
    pg.execute_sql(
        "ALTER TABLE items ADD half numeric GENERATED ALWAYS AS (amount / 2) STORED,"
        " ADD twice numeric GENERATED ALWAYS AS (amount * 2)"
        + ("VIRTUAL" if is_postgresql_18(pg) else "STORED")
    )
    filenode = pg.fetch_value("SELECT pg_relation_filenode('items')")
    widen_amount(pg, mongo)
    mongo.items.insert_one({"_id": 101, "amount": 1.5})
    wait_for_sync(pg, "public")
    amounts = [*map(Decimal, range(1, ROW_COUNT + 1)), Decimal("0.5"), Decimal("1.5")]
    assert pg.execute_sql("SELECT half, twice FROM items ORDER BY _id") == [
        (amount / 2, amount * 2) for amount in amounts
    ]
    assert pg.fetch_value("SELECT pg_relation_filenode('items')") == filenode
    assert pg.fetch_column("SELECT indexname FROM pg_indexes WHERE tablename = 'items'") == [
        "items_pkey"
    ]


def test_definitions_are_evaluated_as_their_owners(pg, mongo, items, roles):
    """In a sync, the function fails for any other role, which would block the widening."""
    pg.execute_sql("""
        CREATE FUNCTION require_role(name) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN
            ASSERT current_user = $1 OR current_setting('session_replication_role') = 'origin';
            RETURN true;
        END $$;
        CREATE FUNCTION check_new_type(bigint) RETURNS boolean IMMUTABLE RETURN true;
        CREATE FUNCTION check_new_type(numeric) RETURNS boolean IMMUTABLE
            RETURN $1 <> 5 OR require_role('{owner}');
        CREATE DOMAIN checked AS integer CHECK (require_role('{analyst}'));
        ALTER TABLE items OWNER TO {owner}, ADD CHECK (check_new_type(amount));
        CREATE INDEX ON items (check_new_type(amount));
        CREATE VIEW parsed AS SELECT amount, '{{1}}'::checked[] FROM items;
        ALTER VIEW parsed OWNER TO {analyst}
        """.format(**roles))
    widen_amount(pg, mongo)
    assert get_amount_type(pg) == "numeric"


def test_rows_are_not_scanned_while_readers_wait(pg, mongo, items):
    """The function fails under an exclusive lock, which would block the widening."""
    pg.execute_sql("""
        CREATE FUNCTION require_unlocked(bigint) RETURNS boolean IMMUTABLE RETURN true;
        CREATE FUNCTION require_unlocked(numeric) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN
            ASSERT $1 <> 5 OR NOT EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid()
                AND relation = 'public.items'::regclass AND mode = 'AccessExclusiveLock');
            RETURN true;
        END $$;
        ALTER TABLE items ADD CHECK (require_unlocked(amount));
        CREATE INDEX ON items (require_unlocked(amount))
        """)
    widen_amount(pg, mongo)
    assert get_amount_type(pg) == "numeric"


@pytest.mark.parametrize(
    "create, blocker, reason, drop",
    [
        pytest.param(
            "CREATE MATERIALIZED VIEW stored AS TABLE amounts",
            "materialized view public.stored",
            "cannot be recreated",
            "DROP MATERIALIZED VIEW stored",
            id="materialized_view",
        ),
        pytest.param(
            "CREATE VIEW bits AS SELECT amount & 1 AS bit FROM amounts",
            "view public.bits",
            "operator does not exist: numeric & bigint",
            "DROP VIEW bits",
            id="operator",
        ),
        pytest.param(
            "CREATE VIEW positional AS SELECT b FROM items i (a, b, c)",
            "view public.positional",
            "by position",
            "DROP VIEW positional",
            id="column_aliases",
        ),
        pytest.param(
            "CREATE FUNCTION smallest() RETURNS bigint RETURN (SELECT min(amount) FROM items)",
            "function public.smallest()",
            "could round",
            "DROP FUNCTION smallest",
            id="function",
        ),
        pytest.param(
            "ALTER TABLE items ADD CONSTRAINT truncating CHECK (amount / 100 = 0)",
            "constraint truncating on table public.items",
            "violated",
            "ALTER TABLE items DROP CONSTRAINT truncating",
            id="violated_check",
        ),
        pytest.param(
            "CREATE INDEX bits ON items ((amount & 1))",
            "index public.bits",
            "operator does not exist",
            "DROP INDEX bits",
            id="index",
        ),
    ],
)
def test_blocker_is_named_and_stops_only_its_widening(
    pg, mongo, items, create, blocker, reason, drop
):
    pg.execute_sql(f"CREATE VIEW amounts AS SELECT amount FROM items; {create}")
    request_widening(mongo)
    assert reason in wait_for_blocker(pg, blocker)
    assert get_amount_type(pg) == "bigint"
    with raises(match=re.escape(blocker)):
        wait_for_sync(pg, "public")

    mongo.items.insert_one({"_id": 101, "amount": 50})
    wait_until(lambda: pg.fetch_value("SELECT max(amount) FROM amounts") == 50)

    pg.execute_sql(drop)
    wait_for_sync(pg, "public")
    assert pg.fetch_value("SELECT min(amount) FROM amounts") == Decimal("0.5")


def test_policy_that_uses_replacement_column_is_named(pg, mongo, items):
    pg.execute_sql("CREATE VIEW latest AS SELECT amount & 1 AS bit FROM items")
    request_widening(mongo)
    wait_for_blocker(pg, "view public.latest")
    name = pg.fetch_value("SELECT '_widening_' || id FROM mongo_cdc.sync_widenings")
    pg.execute_sql(f"DROP VIEW latest; CREATE POLICY equal ON items USING (amount = {name})")
    with raises(match="policy equal .* temporary column"):
        wait_for_sync(pg, "public")
    pg.execute_sql("DROP POLICY equal ON items")
    wait_for_sync(pg, "public")
    assert get_amount_type(pg) == "numeric"


@pytest.mark.parametrize("pg_server", ["postgres", "postgres_without_preload"], indirect=True)
def test_two_widenings_recreate_shared_dependents(pg, mongo):
    """catch_up() builds the indexes in the session, and a worker builds them concurrently."""
    has_workers = pg.fetch_value("SHOW shared_preload_libraries") != ""
    synchronize = "SELECT mongo_cdc.wait('s')" if has_workers else "CALL mongo_cdc.catch_up('s')"
    mongo.items.insert_many({"_id": n, "a": n, "b": n} for n in range(ROW_COUNT))
    pg.execute_sql("SELECT mongo_cdc.sync_database('mongo', %s, 'public', '.*', 's')", mongo.name)
    pg.execute_sql(synchronize)
    pg.execute_sql(
        "CREATE UNIQUE INDEX pair ON items (a, b);"
        "ALTER TABLE items ADD CONSTRAINT ordered CHECK (a <= b);"
        "CREATE VIEW largest AS SELECT max(a + b) FROM items"
    )
    mongo.items.insert_one({"_id": 100, "a": 50.25, "b": 50.5})
    pg.execute_sql(synchronize)
    assert pg.fetch_value("TABLE largest") == Decimal("100.75")
    assert pg.fetch_column(
        "SELECT pg_get_indexdef(indexrelid) FROM pg_index"
        " WHERE indrelid = 'items'::regclass AND indisvalid AND NOT indisprimary"
        " UNION ALL SELECT conname || ' ' || pg_get_constraintdef(oid) FROM pg_constraint"
        " WHERE conrelid = 'items'::regclass AND contype = 'c'"
    ) == ["CREATE UNIQUE INDEX pair ON public.items USING btree (a, b)", "ordered CHECK ((a <= b))"]
