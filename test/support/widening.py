"""A sync of the collection "items", and ways to hold and inspect its widenings."""

from contextlib import contextmanager

from support import wait_until
from support.inbound import get_status, wait_for_sync

WIDENING_COUNT_QUERY = "SELECT count(*) FROM mongo_cdc.sync_widenings"
ALERT_QUERY = "SELECT severity, detail FROM mongo_cdc.alerts WHERE problem = 'widening is blocked'"


def create_sync(pg, mongo, **options):
    pg.execute_sql(
        "SELECT mongo_cdc.sync_database('mongo', %s, 'public', '.*', 'copy', %s)",
        mongo.name,
        options,
    )


def start_sync(pg, mongo, **options):
    create_sync(pg, mongo, **options)
    wait_for_sync(pg)


def insert_items(mongo, count=100):
    mongo.items.insert_many({"_id": n, "v": n} for n in range(count))


def get_column_types(pg):
    return dict(
        pg.execute_sql(
            "SELECT attname, format_type(atttypid, NULL) FROM pg_attribute"
            " WHERE attrelid = 'items'::regclass AND attnum > 0 AND NOT attisdropped"
        )
    )


def take_snapshot(session):
    """Leaves `session` with a snapshot, and with no lock on any target."""
    session.execute_sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")


def wait_for_blocker(pg, text):
    query = "SELECT FROM mongo_cdc.sync_widenings WHERE strpos(blocker, %s) > 0"
    wait_until(lambda: pg.execute_sql(query, text))


def assert_no_widening_remains(pg):
    assert pg.fetch_value(WIDENING_COUNT_QUERY) == 0
    assert pg.fetch_value("SELECT count(*) FROM mongo_cdc.sync_deferred_changes") == 0
    assert pg.execute_sql("SELECT tgname FROM pg_trigger WHERE tgname ~ 'widening'") == []
    assert [name for name in get_column_types(pg) if "widening" in name] == []


def assert_sync_is_exact(pg):
    assert_no_widening_remains(pg)
    assert pg.execute_sql("SELECT * FROM mongo_cdc.verify('copy')") == []
    assert get_status(pg, "last_error") is None


def wait_for_deferred_pages(pg, page_count):
    query = "SELECT count(*) FROM mongo_cdc.sync_deferred_changes"
    wait_until(lambda: pg.fetch_value(query), page_count)


@contextmanager
def hold_snapshot(pg):
    """Keeps all widenings from swapping their columns."""
    with pg.open_session() as reader:
        take_snapshot(reader)
        yield reader
