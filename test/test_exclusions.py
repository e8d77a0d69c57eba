"""An entry of exclude_fields or exclude_collections excludes its target, or is reported."""

import re

import pytest

from support import raises
from support.inbound import create_collection_with_images, create_sync, wait_for_sync

SECRET = "CONFIDENTIAL"
USER = {"_id": 1, "name": "Ann", "token": SECRET, "cards": [{"brand": "x", "number": SECRET}]}
VISIBLE_USER = {"_id": 1, "name": "Ann", "cards": [{"brand": "x"}]}
DOCUMENT_COLUMNS = "_id integer, document jsonb OPTIONS (metadata 'document')"
INVALID_VALUE = "fdw_invalid_attribute_value"

# DB stands for the name of the database.
ACCEPTED_FIELD_LISTS = [
    "token, cards.number",
    '"token", "cards.number"',
    '"token, cards.number"',
    '`token`, "cards"."number"',
    "\N{LEFT DOUBLE QUOTATION MARK}token\N{RIGHT DOUBLE QUOTATION MARK}, cards.number",
    '["token", "cards.number"]',
    "['token', 'cards.number']",
    "[token, cards.number]",
    "{token,cards.number}",
    '{"token","cards.number"}',
    "ARRAY['token', 'cards.number']",
    "('token', 'cards.number')",
    "token; cards.number",
    "token\ncards.number",
    "DB.users.token, DB.users.cards.number",
    "$.token, $.cards[*].number",
    "token, cards.*.number",
    "token, cards[].number",
    "token, cards.[].number",
    "token, cards.$[].number",
    "token, cards.$.number",
    "token, cards[0].number",
    '["DB.users.token", "cards[].number"]',
]

# An entry, and the field that it resembles.
MISTAKEN_FIELD_ENTRIES = [
    ("Token", "token"),
    ("tokne", "token"),
    ("tokens", "token"),
    ("$token", "token"),
    ('"token', "token"),
    ("tok*", "token"),
    ("users.token", "token"),
    ("DB.token", "token"),
    ("other.users.token", "token"),
    ("DB.*.token", "token"),
    ("*.*.token", "token"),
    ("token cards.number", "token"),
    ("token|cards.number", "token"),
    ("number", "cards.number"),
    ("card.number", "cards.number"),
    ("cards_number", "cards.number"),
    ("Cards[].Number", "cards.number"),
]


@pytest.fixture(autouse=True)
def collections(mongo):
    mongo.users.insert_one(USER)
    mongo.orders.insert_one({"_id": 1, "total": 5})


def sync_database(pg, mongo, schema="db", collections=".*", **options):
    statement = "SELECT mongo_cdc.sync_database('mongo', %s, %s, %s, 'copy', %s)"
    pg.execute_sql(statement, mongo.name, schema, collections, options)


def sync_table(pg, mongo, **options):
    create_sync(pg, "users", DOCUMENT_COLUMNS, sync=options)


def alter_sync(pg, **options):
    pg.execute_sql("SELECT mongo_cdc.alter_sync('copy', %s)", options)


def import_schema(pg, mongo, **options):
    pg.execute_sql(
        f"IMPORT FOREIGN SCHEMA {mongo.name} FROM SERVER mongo INTO public"
        f" {pg.format_options(options)}"
    )


def describe(pg, mongo, **options):
    query = "SELECT field FROM mongo_cdc.describe('mongo', %s, 'users', %s) WHERE field <> '_id'"
    return pg.fetch_column(query, mongo.name, options)


def read_changes(pg, mongo, token=None, **options):
    query = "SELECT resume_token, event FROM mongo_cdc.changes('mongo', %s, 'users', %s, NULL, %s)"
    return pg.execute_sql(query, mongo.name, token, options)


def fetch_rows(pg, table):
    """The rows of `table` as documents, without their NULL columns."""
    return pg.fetch_column(f"SELECT jsonb_strip_nulls(to_jsonb(t)) FROM {table} t ORDER BY _id")


def list_targets(pg):
    return pg.fetch_column("SELECT target::text FROM mongo_cdc.targets ORDER BY 1")


def pop_unmatched_entries(pg):
    """The entries that notices have reported since the last call."""
    entries = re.findall(r'entry "(.*)" of option "\w+" matches no', "".join(pg.notices))
    pg.notices.clear()
    return entries


def test_unambiguous_notations_exclude_fields_from_foreign_table_and_describe(pg, mongo):
    for value in ACCEPTED_FIELD_LISTS:
        value = value.replace("DB", mongo.name)
        pg.create_foreign_table("users", f"token text, {DOCUMENT_COLUMNS}", exclude_fields=value)
        assert pg.execute_sql("SELECT token, document FROM users") == [(None, VISIBLE_USER)], value
        assert pg.fetch_column("SELECT _id FROM users WHERE token IS NULL") == [1], value
        pg.execute_sql("DROP FOREIGN TABLE users")
        assert describe(pg, mongo, exclude_fields=value) == ["name", "cards"], value
        assert pop_unmatched_entries(pg) == [], value


def test_unambiguous_notation_excludes_fields_from_every_output(pg, mongo):
    value = f"{{\"{mongo.name}.users.token\", 'cards.$[].number'}}"
    pg.execute_sql("ALTER SERVER mongo OPTIONS (exclude_fields %s)", value)
    sync_database(pg, mongo, max_columns=1)
    create_sync(
        pg,
        "bad_source",
        "_id integer, name integer, token text, cards jsonb",
        "bad",
        sync={"on_error": "park"},
        collection="users",
    )
    import_schema(pg, mongo)
    ((token, _),) = read_changes(pg, mongo)
    mongo.users.insert_one(USER | {"_id": 2})
    for name in "copy", "bad":
        wait_for_sync(pg, name)

    expected = [VISIBLE_USER, VISIBLE_USER | {"_id": 2}]
    assert (
        pg.fetch_column(
            "SELECT _extra || jsonb_build_object('_id', _id) FROM db.users ORDER BY _id"
        )
        == expected
    )
    assert pg.fetch_column("SELECT document FROM mongo_cdc.rejects ORDER BY _id") == expected
    assert fetch_rows(pg, "users") == expected
    assert read_changes(pg, mongo, token)[0][1]["fullDocument"] == expected[1]
    assert pop_unmatched_entries(pg) == []


def test_unambiguous_notation_excludes_fields_from_changelog(pg, mongo, deployment):
    create_collection_with_images(deployment, mongo, "logged").insert_one(USER)
    options = {"mode": "changelog", "scan_full_changelog": True}
    create_sync(
        pg, "logged", DOCUMENT_COLUMNS, sync=options, exclude_fields="{token,cards.*.number}"
    )
    wait_for_sync(pg)
    mongo.logged.delete_one({})
    wait_for_sync(pg)
    rows = pg.execute_sql("SELECT _row_kind, document FROM copy ORDER BY _seq")
    assert rows == [("+I", VISIBLE_USER), ("-D", VISIBLE_USER)]


def test_qualified_entry_applies_only_to_its_collection(pg, mongo):
    mongo.orders.update_one({}, {"$set": {"token": "public"}})
    sync_database(pg, mongo, exclude_fields=f"{mongo.name}.users.token, cards.number")
    wait_for_sync(pg)
    assert fetch_rows(pg, "db.users") == [VISIBLE_USER]
    assert fetch_rows(pg, "db.orders") == [{"_id": 1, "total": 5, "token": "public"}]


def test_qualified_entry_for_table_over_several_collections_is_rejected(pg, mongo):
    options = {"exclude_fields": f"{mongo.name}.users.token"}
    with raises(INVALID_VALUE, 'similar field "token"'):
        create_sync(pg, "source", DOCUMENT_COLUMNS, sync=options, collection="users|orders")


def test_literal_entries_still_exclude_fields_with_unusual_names(pg, mongo):
    names = ['"quoted"', "a;b", "list[]", "first name", "price (USD)", '"_id"', "'a", "b'"]
    kept = {"_id": 1, "first": 1, "price": 1, "odd": {"kept": 1}, "inner": 1}
    mongo.odd.insert_one(
        kept | dict.fromkeys(names, SECRET) | {"odd": {"kept": 1, "inner": SECRET}}
    )
    pg.create_foreign_table(
        "odd", DOCUMENT_COLUMNS, exclude_fields=", ".join([*names, "odd.inner"])
    )
    assert pg.fetch_value("SELECT document FROM odd") == kept


def test_similar_field_entry_is_rejected_and_both_hints_work(pg, mongo):
    for entry, field in MISTAKEN_FIELD_ENTRIES:
        entry = entry.replace("DB", mongo.name)
        with raises(
            INVALID_VALUE, re.escape(f'entry "{entry}" of option "exclude_fields"')
        ) as error:
            describe(pg, mongo, exclude_fields=entry)
        assert f'"{mongo.name}.users" has the similar field "{field}"' in error.text, entry
        corrected, confirmed = re.findall(
            r'(?:Write|write it as) "(.*?)"[;.]', error.diag.message_hint
        )
        assert corrected == field
        assert describe(pg, mongo, exclude_fields=confirmed) == ["name", "token", "cards"]
        assert pop_unmatched_entries(pg) == [confirmed]


def test_similar_field_that_another_entry_excludes_gets_only_notice(pg, mongo):
    assert describe(pg, mongo, exclude_fields="Token, token") == ["name", "cards"]
    assert pop_unmatched_entries(pg) == ["Token"]


def test_wildcard_for_keys_of_subdocument_is_rejected(pg, mongo):
    mongo.users.insert_one({"_id": 2, "cards": {"work": {"number": SECRET}}})
    with raises(INVALID_VALUE, 'does not match field "cards.work.number"'):
        sync_database(pg, mongo, exclude_fields="cards.*.number")
    pg.create_foreign_table("users", DOCUMENT_COLUMNS, exclude_fields="cards.*.number")
    assert "stands only for the elements of an array" in pg.notices[-1]


def test_quoted_id_is_rejected(pg, mongo):
    with raises("invalid_parameter_value", '"_id"'):
        sync_database(pg, mongo, exclude_fields='"_id"')


@pytest.mark.parametrize("on_server", [False, True], ids=["call", "server"])
@pytest.mark.parametrize("use", [describe, import_schema, read_changes, sync_table, sync_database])
def test_field_entries_are_checked_at_first_use(pg, mongo, use, on_server):
    def use_with(value):
        if on_server:
            pg.execute_sql("ALTER SERVER mongo OPTIONS (SET exclude_fields %s)", value)
        use(pg, mongo, **({} if on_server else {"exclude_fields": value}))

    pg.execute_sql("ALTER SERVER mongo OPTIONS (exclude_fields '')")
    with raises(INVALID_VALUE, 'similar field "token"'), pg.transaction():
        use_with("Token")
    use_with("token, password")
    assert pop_unmatched_entries(pg) == ["password"]


def test_foreign_table_entries_are_checked_by_sync_table(pg, mongo):
    with raises(INVALID_VALUE, 'similar field "token"'):
        create_sync(pg, "users", DOCUMENT_COLUMNS, exclude_fields="Token")


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT mongo_cdc.alter_sync('copy', jsonb_build_object('exclude_fields', %s))",
        "ALTER FOREIGN TABLE users OPTIONS (exclude_fields %s)",
        "ALTER SERVER mongo OPTIONS (exclude_fields %s)",
    ],
    ids=["alter_sync", "table", "server"],
)
def test_changed_field_entries_of_running_sync_are_checked_and_applied(pg, mongo, statement):
    sync_table(pg, mongo)
    wait_for_sync(pg)
    with raises(INVALID_VALUE, 'similar field "token"'):
        pg.execute_sql(statement, "Token")
    pg.execute_sql(statement, "{token,cards[].number,password}")
    assert pop_unmatched_entries(pg) == ["password"]
    wait_for_sync(pg)
    assert pg.fetch_value("SELECT document FROM copy") == VISIBLE_USER


def test_table_option_that_sync_overrides_gets_notice(pg, mongo):
    sync_table(pg, mongo, exclude_fields="token")
    pg.execute_sql("ALTER FOREIGN TABLE users OPTIONS (exclude_fields 'name')")
    assert 'option "exclude_fields" has no effect on table public.copy' in "".join(pg.notices)


def test_entries_for_empty_database_get_notices_and_apply_later(pg, mongo):
    mongo.client.drop_database(mongo.name)
    sync_database(pg, mongo, exclude_fields="'token', cards.number", exclude_collections="'orders'")
    assert sorted(pop_unmatched_entries(pg)) == ["cards.number", "orders", "token"]
    mongo.users.insert_one(USER)
    mongo.orders.insert_one({"_id": 1})
    wait_for_sync(pg)
    assert list_targets(pg) == ["db.users"] and fetch_rows(pg, "db.users") == [VISIBLE_USER]


def test_tables_added_to_sync_inherit_its_excluded_fields(pg, mongo):
    sync_database(pg, mongo, collections="orders", exclude_fields="{token,total}")
    sync_database(pg, mongo, "second", "users|later", exclude_fields="cards.number")
    create_sync(pg, "users", DOCUMENT_COLUMNS, "declared", "copy", exclude_fields="name")
    assert sum("inherit" in notice for notice in pg.notices) == 2
    mongo.later.insert_one(USER)
    wait_for_sync(pg)
    assert fetch_rows(pg, "second.users") == fetch_rows(pg, "second.later") == [VISIBLE_USER]
    assert pg.fetch_value("SELECT document FROM declared") == {"_id": 1, "cards": [{"brand": "x"}]}


def test_inherited_entry_that_resembles_field_of_added_table_is_rejected(pg, mongo):
    sync_database(pg, mongo, collections="orders", exclude_fields="Token")
    with raises(INVALID_VALUE, 'similar field "token"'):
        sync_database(pg, mongo, "second", "users")


def test_rules_added_to_sync_inherit_its_excluded_collections(pg, mongo):
    mongo.logs.insert_one({"_id": 1})
    sync_database(pg, mongo, collections="orders", exclude_collections="users")
    sync_database(pg, mongo, "second")
    sync_database(pg, mongo, "third", exclude_collections="logs")
    assert list_targets(pg) == ["db.orders", "second.logs", "second.orders", "third.orders"]


def test_unambiguous_notations_exclude_collections(pg, mongo):
    mongo.logs.insert_one({"_id": 1})
    for value in [
        '"users", "logs"',
        "['users', 'lo.*']",
        "[users, logs]",
        "{users,logs}",
        "users; logs",
        f"'{mongo.name}.users', logs",
        "[u]sers, [k-m]ogs",
    ]:
        pg.execute_sql("BEGIN")
        import_schema(pg, mongo, exclude_collections=value)
        assert pg.fetch_column("SELECT ftrelid::regclass::text FROM pg_foreign_table") == ["orders"]
        sync_database(pg, mongo, exclude_collections=value)
        assert list_targets(pg) == ["db.orders"], value
        assert pop_unmatched_entries(pg) == [], value
        pg.execute_sql("ROLLBACK")


@pytest.mark.parametrize("use", [import_schema, sync_database])
def test_similar_collection_entry_is_rejected_and_others_get_notice(pg, mongo, use):
    for entry in "Users", "user", "US.*", "us*", "other.users", "users logs":
        with raises(INVALID_VALUE, 'similar collection "users".*Write "users"'):
            use(pg, mongo, exclude_collections=entry)
    use(pg, mongo, exclude_collections="(Users), archive.*")
    assert pop_unmatched_entries(pg) == ["(Users)", "archive.*"]


def test_collection_entries_of_server_and_alter_sync_are_checked(pg, mongo):
    pg.execute_sql("ALTER SERVER mongo OPTIONS (exclude_collections 'Users')")
    with raises(INVALID_VALUE, 'similar collection "users"'):
        sync_database(pg, mongo)
    pg.execute_sql("ALTER SERVER mongo OPTIONS (DROP exclude_collections)")
    sync_database(pg, mongo)
    with raises(INVALID_VALUE, 'similar collection "users"'):
        alter_sync(pg, exclude_collections="Users")
    alter_sync(pg, exclude_collections="{users}")
    wait_for_sync(pg)
    assert list_targets(pg) == ["db.orders"]
