"""Privilege checks on syncs for roles that are not superusers."""

import pytest

from support import raises, wait_until

DENIED = "insufficient_privilege"
PASSWORD = "p%@:/#+1-secret"
SYNC_QUERY = "SELECT mongo_cdc.sync_table('items', %s, 'user_sync', %s)"


@pytest.fixture
def new_role(pg, mongo):
    """Returns a function that creates a role with a schema and sync privileges, and connects."""
    mongo.items.insert_many([{"_id": 1, "v": 1}, {"_id": 2, "v": 2}])
    mongo.client.admin.command("createUser", mongo.name, pwd=PASSWORD, roles=["readAnyDatabase"])

    def create_role(name):
        role = f"{mongo.name}_{name}"
        pg.execute_sql(
            f"CREATE ROLE {role} LOGIN; CREATE SCHEMA AUTHORIZATION {role};"
            f"GRANT USAGE ON SCHEMA {role} TO PUBLIC;"
            f"GRANT USAGE ON FOREIGN SERVER mongo TO {role};"
            f"GRANT EXECUTE ON ALL ROUTINES IN SCHEMA mongo_cdc TO {role}"
        )
        session = pg.open_session(role)
        credentials = session.format_options({"username": mongo.name, "password": PASSWORD})
        session.execute_sql(f"CREATE USER MAPPING FOR CURRENT_USER SERVER mongo {credentials}")
        session.create_foreign_table("items", "_id integer, v integer")
        return session

    yield create_role
    mongo.client.admin.command("dropUser", mongo.name)


@pytest.fixture
def ann(new_role):
    return new_role("ann")


@pytest.fixture
def bob(new_role):
    return new_role("bob")


def start_sync_as(role, target="copy", **options):
    role.execute_sql(SYNC_QUERY, target, options)
    role.execute_sql("SELECT mongo_cdc.wait('user_sync', '30s')")


def wait_for_error(role):
    return wait_until(lambda: role.fetch_value("SELECT last_error FROM mongo_cdc.status"))


def test_role_without_grants_cannot_call_mongodb_functions(pg, database_name):
    pg.execute_sql(f"CREATE ROLE {database_name}")
    calls = ["describe('mongo', 'a', 'b')", "collections('mongo')", "changes('mongo', 'a', 'b')"]
    calls += ["command('mongo', 'a', '{}')", "sync_database('mongo', 'a')"]
    for call in calls + ["sync_table('pg_class', 'a')"]:
        with raises(DENIED):
            pg.execute_sql(f"SET LOCAL ROLE {database_name}; SELECT mongo_cdc.{call}")
    writable_query = """SELECT relname FROM pg_class WHERE relnamespace = 'mongo_cdc'::regnamespace
                  AND has_table_privilege(%s, oid, 'INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER')"""
    assert pg.fetch_column(writable_query, database_name) == []


def test_sync_of_another_role_is_invisible_and_uncontrollable(pg, mongo, ann, bob):
    mongo.items.insert_one({"_id": 3, "v": "private"})
    start_sync_as(ann, on_error="park")
    for relation in ("status", "targets", "checkpoints", "rejects"):
        assert ann.execute_sql(f"TABLE mongo_cdc.{relation}") and pg.execute_sql(
            f"TABLE mongo_cdc.{relation}"
        )
    readable_query = """SELECT oid::regclass::text FROM pg_class WHERE relkind IN ('r', 'v')
                  AND relnamespace = 'mongo_cdc'::regnamespace AND relname <> 'options'
                  AND has_table_privilege(oid, 'SELECT')"""
    for relation in bob.fetch_column(readable_query):
        assert bob.execute_sql(f"TABLE {relation}") == [], relation

    calls = [f"{name}('user_sync')" for name in "wait pause resume drop_sync verify resync".split()]
    calls += ["retry_rejects('user_sync')", "alter_sync('user_sync', '{}')"]
    calls += [
        f"remove_table('user_sync', '{ann.user}.copy')",
        "sync_table('items', 'more', 'user_sync')",
    ]
    for statement in [f"SELECT mongo_cdc.{c}" for c in calls] + [
        "CALL mongo_cdc.catch_up('user_sync')"
    ]:
        with raises(DENIED):
            bob.execute_sql(statement)


def test_sync_uses_user_mapping_and_privileges_of_creator(pg, mongo, ann, bob):
    with raises(DENIED):
        bob.execute_sql(f"SELECT mongo_cdc.sync_table('{ann.user}.items', 'forbidden')")
    ann.execute_sql(f"GRANT SELECT ON items TO {bob.user}")
    bob.execute_sql("DROP USER MAPPING FOR CURRENT_USER SERVER mongo")
    with raises(match="user mapping not found"):
        bob.execute_sql(f"SELECT mongo_cdc.sync_table('{ann.user}.items', 'forbidden')")
    pg.execute_sql(f"REVOKE USAGE ON FOREIGN SERVER mongo FROM {ann.user}")
    for call in ("sync_database('mongo', %s, 'x')", "changes('mongo', %s, 'items')"):
        with raises(DENIED, match="foreign server"):
            ann.execute_sql(f"SELECT mongo_cdc.{call}", mongo.name)


def test_target_requires_write_privilege(pg, ann, bob):
    ann.execute_sql("CREATE TABLE ann_table (_id integer PRIMARY KEY, v integer)")
    for target in (f"{ann.user}.ann_table", f"{ann.user}.new", "public.new"):
        with raises(DENIED):
            bob.execute_sql(SYNC_QUERY, target, {})
    for target in ("pg_catalog.pg_description", "mongo_cdc.syncs"):
        with raises():
            pg.execute_sql(f"SELECT mongo_cdc.sync_table('{ann.user}.items', %s)", target)
    assert pg.execute_sql("TABLE mongo_cdc.status") == []


@pytest.mark.parametrize(
    "revoke_sql, grant_sql",
    [
        ("ALTER TABLE {0}.copy OWNER TO postgres", "ALTER TABLE {0}.copy OWNER TO {0}"),
        ("REVOKE INSERT ON {0}.copy FROM {0}", "GRANT INSERT ON {0}.copy TO {0}"),
        ("REVOKE SELECT ON {0}.items FROM {0}", "GRANT SELECT ON {0}.items TO {0}"),
        (
            "REVOKE USAGE ON FOREIGN SERVER mongo FROM {0}",
            "GRANT USAGE ON FOREIGN SERVER mongo TO {0}",
        ),
        (
            "ALTER TABLE {0}.copy ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
            "ALTER TABLE {0}.copy DISABLE ROW LEVEL SECURITY",
        ),
    ],
    ids=["ownership", "target", "source", "server", "row_security"],
)
def test_sync_stops_writing_after_privilege_is_revoked(pg, mongo, ann, revoke_sql, grant_sql):
    """Either the revocation raises an error, or the sync stops."""
    start_sync_as(ann)
    count_query = f"SELECT count(*) FROM {ann.user}.copy"
    with raises(match="permission denied|row.level security|owner"):
        pg.execute_sql(revoke_sql.format(ann.user))
        mongo.items.insert_one({"_id": 3})
        ann.execute_sql("SELECT mongo_cdc.wait('user_sync', '10s')")
    assert pg.fetch_value(count_query) == 2
    pg.execute_sql(grant_sql.format(ann.user))
    mongo.items.replace_one({"_id": 3}, {}, upsert=True)
    wait_until(lambda: pg.fetch_value(count_query), equals=3)


@pytest.mark.parametrize("creator", ["owner", "superuser"])
def test_table_code_never_runs_as_more_privileged_role(pg, mongo, ann, creator):
    """A trigger, a default, a domain and an index expression each log the current user."""
    ann.execute_sql(f"""CREATE FUNCTION {ann.user}.log_current_user() RETURNS boolean
            IMMUTABLE LANGUAGE plpgsql AS $$
            BEGIN RAISE LOG 'code ran as %.', current_user; RETURN true; END $$;
        CREATE FUNCTION log_trigger() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN PERFORM {ann.user}.log_current_user(); RETURN NEW; END $$;
        CREATE FUNCTION check_and_log(integer) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$
            BEGIN RETURN {ann.user}.log_current_user(); END $$;
        CREATE DOMAIN checked AS integer CHECK (check_and_log(VALUE));
        CREATE TABLE ann_table (_id integer PRIMARY KEY, v checked,
            logged boolean DEFAULT log_current_user());
        CREATE INDEX ON ann_table (check_and_log(v));
        CREATE TRIGGER log_trigger BEFORE INSERT OR UPDATE ON ann_table
            FOR EACH ROW EXECUTE FUNCTION log_trigger();
        ALTER TABLE ann_table ENABLE ALWAYS TRIGGER log_trigger""")
    role = ann if creator == "owner" else pg
    pg.create_foreign_table("items", "_id integer, v integer")
    start_sync_as(role, f"{ann.user}.ann_table")
    mongo.items.update_many({}, {"$inc": {"v": 1}})
    role.execute_sql("SELECT mongo_cdc.wait('user_sync'); SELECT mongo_cdc.verify('user_sync')")
    role.execute_sql("SELECT mongo_cdc.resync('user_sync')")
    role.execute_sql("SELECT mongo_cdc.wait('user_sync')")
    assert ann.fetch_column("SELECT v FROM ann_table ORDER BY 1") == [2, 3]
    assert (
        f"code ran as {ann.user}." in pg.read_log() and "code ran as postgres." not in pg.read_log()
    )


@pytest.mark.parametrize(
    "escape", ["RESET ROLE", "RESET SESSION AUTHORIZATION", "SET ROLE postgres"]
)
def test_trigger_cannot_change_role(ann, escape):
    ann.execute_sql(f"""CREATE TABLE ann_table (_id integer PRIMARY KEY, v integer);
        CREATE FUNCTION escape() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN {escape}; RETURN NEW; END $$;
        CREATE TRIGGER escape BEFORE INSERT ON ann_table FOR EACH ROW EXECUTE FUNCTION escape();
        ALTER TABLE ann_table ENABLE ALWAYS TRIGGER escape""")
    with raises(match="security-(restricted|definer)"):
        start_sync_as(ann, "ann_table")


def test_caller_search_path_does_not_affect_internal_queries(pg, ann):
    ann.execute_sql(f"""CREATE FUNCTION equal(text, text) RETURNS boolean LANGUAGE plpgsql AS $$
            BEGIN RAISE LOG 'code ran as %.', current_user; RETURN texteq($1, $2); END $$;
        CREATE OPERATOR = (FUNCTION = equal, LEFTARG = text, RIGHTARG = text);
        SET search_path = {ann.user}, pg_catalog""")
    start_sync_as(ann)
    ann.execute_sql(
        "TABLE mongo_cdc.status; TABLE mongo_cdc.targets; SELECT mongo_cdc.drop_sync('user_sync')"
    )
    assert "code ran as postgres." not in pg.read_log()


def test_outbound_sync_requires_read_privileges_of_creator(pg, mongo, ann, bob):
    ann.execute_sql(
        "CREATE TABLE ann_table (_id integer PRIMARY KEY, v integer);"
        " INSERT INTO ann_table VALUES (1)"
    )
    bob.create_foreign_table("sink", "_id integer, v integer", primary_key="_id")
    outbound = f"SELECT mongo_cdc.sync_table('{ann.user}.ann_table', 'sink')"
    ann.execute_sql(f"GRANT SELECT ON ann_table TO {bob.user}")
    with raises(DENIED, match="(?i)replicat"):
        bob.execute_sql(outbound)
    pg.execute_sql(f"ALTER ROLE {bob.user} REPLICATION")
    ann.execute_sql("ALTER TABLE ann_table ENABLE ROW LEVEL SECURITY")
    with raises(match="row.level security"):
        bob.execute_sql(outbound)
    ann.execute_sql(
        f"ALTER TABLE ann_table DISABLE ROW LEVEL SECURITY; REVOKE ALL ON ann_table FROM {bob.user}"
    )
    with raises(DENIED):
        bob.execute_sql(outbound)
    assert mongo.sink.find_one() is None


def test_failing_sync_does_not_expose_password(pg, mongo, ann):
    start_sync_as(ann)
    ann.execute_sql(
        "ALTER USER MAPPING FOR CURRENT_USER SERVER mongo OPTIONS (SET password 'wrong-secret')"
    )
    assert "could not log in" in wait_for_error(ann)
    view_rows = [
        pg.execute_sql(f"TABLE mongo_cdc.{view}") for view in ("status", "targets", "syncs")
    ]
    assert "-secret" not in repr(view_rows) + pg.read_log()
    ann.execute_sql(
        "ALTER USER MAPPING FOR CURRENT_USER SERVER mongo OPTIONS (SET password %s)", PASSWORD
    )
    mongo.items.insert_one({"_id": 3})
    wait_until(lambda: ann.fetch_value("SELECT count(*) FROM copy"), equals=3)


def test_sync_stops_after_its_role_is_dropped(pg, mongo, ann):
    start_sync_as(ann)
    ann.close()
    with raises("dependent_objects_still_exist"):
        pg.execute_sql(f"DROP ROLE {ann.user}")
    pg.execute_sql(f"REASSIGN OWNED BY {ann.user} TO postgres; DROP OWNED BY {ann.user}")
    pg.execute_sql(f"DROP ROLE {ann.user}")
    mongo.items.insert_one({"_id": 3})
    with raises(match="role|owner"):
        pg.execute_sql("SELECT mongo_cdc.wait('user_sync', '30s')")
    assert pg.fetch_value(f"SELECT count(*) FROM {ann.user}.copy") == 2
    pg.execute_sql("SELECT mongo_cdc.drop_sync('user_sync')")
    assert pg.execute_sql("TABLE mongo_cdc.status") == []


def test_error_does_not_expose_row_hidden_by_view(mongo, ann, bob):
    mongo.items.insert_one({"_id": 4711, "v": "secret"})
    ann.execute_sql(
        "CREATE VIEW filtered WITH (security_barrier) AS SELECT * FROM items WHERE _id + 0 < 3"
    )
    ann.execute_sql(f"GRANT SELECT ON filtered TO {bob.user}")
    with raises("data_exception", "4711.*secret"):
        ann.execute_sql("TABLE filtered")
    with raises("data_exception", '^(?!.*(4711|secret)).*does not fit column "v"'):
        bob.execute_sql(f"TABLE {ann.user}.filtered")
