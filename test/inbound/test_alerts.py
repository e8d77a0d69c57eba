"""The view mongo_cdc.alerts."""

from support import wait_until
from support.inbound import ITEMS, insert_documents, start_sync, wait_for_sync


def get_alerts(pg):
    return pg.execute_sql("SELECT sync, target::text, severity, problem FROM mongo_cdc.alerts")


def get_hint(pg):
    return pg.fetch_value("SELECT hint FROM mongo_cdc.alerts")


def test_failed_sync_and_rejects_are_reported_without_document_values(pg, mongo):
    mongo.items.insert_one({"_id": 1, "n": 1})
    start_sync(pg, "items", ITEMS)
    assert get_alerts(pg) == []
    mongo.items.insert_one({"_id": 987654, "n": "secret"})
    wait_until(lambda: get_alerts(pg), [("copy", None, "error", "sync failed")])
    leak_query = "SELECT FROM mongo_cdc.alerts a WHERE a::text ~ 'secret|987654'"
    assert pg.execute_sql(leak_query) == []

    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", {"on_error": "park"})
    wait_until(lambda: get_alerts(pg), [("copy", "copy", "warning", "rejected documents")])
    assert pg.execute_sql(leak_query) == []
    pg.execute_sql("SET ROLE pg_signal_backend")
    assert get_alerts(pg) == []
    pg.execute_sql("RESET ROLE")

    mongo.items.delete_one({"_id": 987654})
    wait_for_sync(pg)
    assert get_alerts(pg) == []


def test_inactive_sync_is_reported_unless_user_paused_it(pg, mongo):
    insert_documents(mongo.items, 3)
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    wait_until(lambda: pg.fetch_value("SELECT pid IS NULL FROM mongo_cdc.status"))
    assert get_alerts(pg) == []

    # The catalog state of a restored sync.
    pg.execute_sql("UPDATE mongo_cdc.syncs SET paused = false")
    assert get_alerts(pg) == [("copy", None, "warning", "sync was not resumed")]
    with pg.transaction():
        pg.execute_sql(get_hint(pg))
        assert get_alerts(pg) == [("copy", None, "warning", "no worker")]
    wait_for_sync(pg)
    assert get_alerts(pg) == []


def test_low_oplog_headroom_and_incomplete_table_are_reported(pg, mongo):
    insert_documents(mongo.items, 3)
    start_sync(pg, "items", ITEMS)
    pg.execute_sql("SELECT mongo_cdc.pause('copy')")
    wait_until(lambda: pg.fetch_value("SELECT pid IS NULL FROM mongo_cdc.status"))
    age_checkpoint = "UPDATE mongo_cdc.checkpoints SET cluster_time = now() - interval '1 h'"
    pg.execute_sql(f"{age_checkpoint}, oplog_window = '90 min'")
    assert get_alerts(pg) == [("copy", None, "warning", "low oplog headroom")]
    pg.execute_sql(f"{age_checkpoint}, oplog_window = '1 day'")
    pg.execute_sql("UPDATE mongo_cdc.sync_feeds SET incomplete = true")
    assert get_alerts(pg) == [("copy", "copy", "warning", "incomplete table")]
