"""The manual's SQL runs, and every SQL object is described. CONTRIBUTING.md has the convention."""

import re
import subprocess

import pytest

from demo.demo import insert_sample_data
from support import ROOT, options_page

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.exists()]
STEP_PATTERN = re.compile(
    r"<!-- setup:(?P<setup>.*?)-->"
    r"|(<!-- needs MongoDB (?P<major>\d+)\.0 -->\s*)?"
    r"(<!-- (?P<mark>fails|not run): (?P<text>[^\n]*?) -->\s*)?^ *```sql\n(?P<sql>.*?)^ *```",
    re.DOTALL | re.MULTILINE,
)
# Redirects every server to the test deployment, so that no host in a page is resolved or contacted.
REDIRECT_SQL = """
CREATE FUNCTION pg_catalog.redirect() RETURNS event_trigger SECURITY DEFINER LANGUAGE plpgsql AS $$
BEGIN
    UPDATE pg_foreign_server SET srvoptions = ('uri=' || %s) || ARRAY(
        SELECT o FROM unnest(srvoptions) o WHERE o !~* '^(uri|hosts|scheme|connection.options)=');
END $$;
CREATE EVENT TRIGGER redirect ON ddl_command_end WHEN TAG IN ('CREATE SERVER', 'ALTER SERVER')
    EXECUTE FUNCTION redirect()
"""


def build_script(page, version=(99,)):
    """Returns one psql script with all SQL blocks of `page`, and the expected errors."""
    lines, errors = [], []
    for step in STEP_PATTERN.finditer(page.read_text()):
        if step["major"] and version < (int(step["major"]),):
            continue
        if step["mark"] == "fails":
            errors.append(step["text"])
            lines += [r"\set ON_ERROR_STOP off", step["sql"], r"\set ON_ERROR_STOP on"]
        elif not step["mark"]:
            lines.append(step["sql"] or step["setup"] + ";")
    return "\n".join(lines), errors


@pytest.fixture
def store(replica_set):
    client = replica_set.client
    before = set(client.list_database_names())
    client.admin.command("createUser", "app", pwd="secret", roles=["root"])
    insert_sample_data(client.store)
    yield
    client.admin.command("dropUser", "app")
    for name in set(client.list_database_names()) - before:
        client.drop_database(name)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if build_script(p)[0]], ids=lambda page: page.stem
)
def test_page_sql_runs_with_only_expected_errors(page, store, replica_set, new_postgres):
    sql, errors = build_script(page, replica_set.version)
    server = new_postgres(statement_timeout="60s")
    with server.connect() as pg:
        pg.execute_sql(REDIRECT_SQL, replica_set.uri)
        if "CREATE EXTENSION mongo_cdc_fdw" not in sql:
            pg.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
            if "CREATE SERVER shop " not in sql:
                pg.create_server("shop", uri=replica_set.uri, default_database="store")
    result = subprocess.run(
        [server.bindir / "psql", "--no-psqlrc", "--echo-errors", "--set=ON_ERROR_STOP=on"],
        input=sql,
        env=server.get_client_environment() | {"PGCLIENTENCODING": "UTF8"},
        capture_output=True,
        text=True,
    )
    server.kill()
    assert result.returncode == 0, result.stderr
    raised = result.stderr.split("ERROR: ")[1:]
    assert len(raised) == len(errors), result.stderr
    for expected, actual in zip(errors, raised):
        assert expected in actual.partition("STATEMENT: ")[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page_links_point_to_existing_files(page):
    targets = re.findall(r"\]\((?!\w+:)([\w./-]+)(?:#[\w-]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_options_page_is_up_to_date(extension_pg):
    assert options_page.PAGE.read_text() == options_page.render_page(extension_pg), "run: make docs"


def test_every_sql_object_has_comment(extension_pg):
    objects = extension_pg.execute_sql("""SELECT pg_describe_object(classid, objid, 0),
                  obj_description(objid, classid::regclass::name)
           FROM pg_depend d JOIN pg_extension e ON e.oid = refobjid AND extname = 'mongo_cdc_fdw'
           WHERE deptype = 'e' AND NOT EXISTS (
               SELECT FROM pg_depend part
               WHERE (part.classid, part.objid, part.deptype) = (d.classid, d.objid, 'i'))""")
    assert "function mongo_cdc.handler()" in dict(objects)
    assert [name for name, comment in objects if not comment] == []


@pytest.mark.parametrize("kind", ["function", "column", "setting"])
def test_reference_lists_every_public_name(extension_pg, kind):
    names = {
        "function": """SELECT proname || '(' FROM pg_proc
            WHERE pronamespace = 'mongo_cdc'::regnamespace
                AND obj_description(oid) !~ '^(internal|implements)|foreign-data wrapper'""",
        "column": """SELECT '`' || column_name || '`' FROM information_schema.columns
            WHERE table_schema = 'mongo_cdc'
                AND table_name IN ('status', 'targets', 'alerts', 'options', 'lookup_cache')""",
        "setting": "SELECT name FROM pg_settings WHERE name ~ '^mongo_cdc\\.'",
    }
    page = (ROOT / "docs/functions.md").read_text()
    object_names = extension_pg.fetch_column(names[kind])
    assert object_names and [name for name in object_names if name not in page] == []
