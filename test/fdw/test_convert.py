"""Conversion of BSON to rows, for values that SQL scripts cannot easily construct."""

import json
import math
import random

import pytest
from bson import Decimal128

from support import documents as d
from support import raises


def insert_raw_documents(collection, *field_lists):
    collection.insert_many(
        [d.to_raw_document(d.make_document(list(fields))) for fields in field_lists]
    )


def to_relaxed_json(value):
    """Converts `value` to relaxed Extended JSON; some corpus cases are only canonical."""
    if isinstance(value, list):
        return list(map(to_relaxed_json, value))
    if not isinstance(value, dict):
        return value
    if value.keys() in ({"$numberInt"}, {"$numberLong"}):
        return int(*value.values())
    if value.keys() == {"$numberDouble"} and math.isfinite(float(value["$numberDouble"])):
        return d.Decimal(value["$numberDouble"])
    if value.keys() == {"$date"} and isinstance(value["$date"], dict):
        return d.make_date(int(value["$date"]["$numberLong"])).json
    return {key: to_relaxed_json(inner) for key, inner in value.items()}


def test_bson_corpus_decodes_to_relaxed_extended_json(pg, mongo, shared_data):
    cases = [
        case
        for file in sorted((shared_data / "bson-corpus").glob("*.json"))
        for case in json.loads(file.read_text()).get("valid", [])
        if case["description"] != "subtype 0x07"  # MongoDB rejects it.
    ]
    assert len(cases) > 600
    nested = [d.Value("object", 3, bytes.fromhex(case["canonical_bson"]), None) for case in cases]
    # Every MongoDB version accepts any field name inside a JavaScript scope.
    scopes = [d.encode_string(b"") + value.payload for value in nested]
    sizes = [(len(scope) + 4).to_bytes(4, "little") for scope in scopes]
    values = [d.Value("", 15, size + scope, None) for size, scope in zip(sizes, scopes)]
    insert_raw_documents(
        mongo.corpus, *([(b"_id", d.make_integer(n)), (b"v", v)] for n, v in enumerate(values))
    )
    pg.create_foreign_table("corpus", "_id int, v jsonb, t json OPTIONS (field 'v')")
    rows = pg.execute_sql("SELECT (v->'$scope')::text, t::jsonb = v FROM corpus ORDER BY _id")
    for case, (actual, json_equals_jsonb) in zip(cases, rows, strict=True):
        expected = case.get("relaxed_extjson", case["canonical_extjson"]).replace("\\u0000", "␛00")
        assert d.json_equals(d.parse_json(actual), to_relaxed_json(d.parse_json(expected))), case[
            "description"
        ]
        assert json_equals_jsonb, case["description"]


def test_invalid_string_raises_error_or_is_escaped_in_extra(pg, mongo):
    inner = d.make_document(
        [(b"t\xff", d.make_string(b"\0")), (b"t\xff", d.make_string("␛00".encode()))]
    )
    insert_raw_documents(
        mongo.items,
        [(b"_id", d.make_integer(1)), (b"s", d.make_string(b"a\0b")), (b"o", inner)],
        [(b"_id", d.make_integer(2)), (b"s", d.make_string(b"a\xc3("))],
    )
    pg.create_foreign_table("items", "_id int, s text, o jsonb")
    with raises("data_exception", match='field "s" of .*items with _id 1.*NUL or invalid'):
        pg.execute_sql("SELECT s FROM items")
    pg.execute_sql("ALTER FOREIGN TABLE items ADD extra jsonb OPTIONS (metadata 'extra')")
    assert pg.execute_sql("SELECT s, o, extra FROM items ORDER BY _id") == [
        ("a\ufffdb", {"t␛FF": "␛00", "t␛FF␛002": "␛E2␛90␛9B00"}, {"s": "a␛00b"}),
        ("a\ufffd(", None, {"s": "a␛C3("}),
    ]


def test_field_names_with_dots_and_dollars_are_read_and_filtered(pg, mongo, field_names):
    if b"$p" not in field_names:
        pytest.skip("needs MongoDB 5.0")
    nested = d.make_document([(b"b", d.make_integer(2))])
    fields = [(b"a.b", d.make_integer(1)), (b"a", nested), (b"$p", d.make_integer(3))]
    insert_raw_documents(mongo.items, [(b"_id", d.make_integer(1))] + fields)
    pg.create_foreign_table("items", r""" "a\.b" int, "a.b" int, "$p" int """)
    assert pg.execute_sql("TABLE items") == [(1, 2, 3)]
    assert pg.fetch_column(
        r'SELECT "$p" FROM items WHERE "a\.b" = 1 AND "a.b" = 2 AND "$p" = 3'
    ) == [3]


def test_array_with_non_numeric_keys_reports_each_mismatch_once(pg, mongo):
    """MongoDB does not validate array keys, so a path can match both a key and an element."""
    fields = [(name.encode(), d.make_string(b"text")) for name in "pqrs"]
    array = d.make_document(fields + [(b"0", d.make_document(fields))])
    array.type_code = 4
    insert_raw_documents(mongo.items, [(b"_id", d.make_integer(1)), (b"a", array)])
    columns = ", ".join(f"{name} int OPTIONS (field 'a.{name}')" for name in "pqrs")
    pg.create_foreign_table("items", columns + ", extra jsonb OPTIONS (metadata 'extra')")
    extra = {"_id": 1, "a": ["text"] * 4 + [dict.fromkeys("pqrs", "text")]}
    assert pg.execute_sql("TABLE items") == [(None, None, None, None, extra)]


def test_short_strings_differing_in_any_byte_are_distinguished(pg, mongo):
    """Short strings are compared, validated and copied with overlapping word loads."""
    letters = "abcdefghijklmnopqr"
    positions = [(size, index) for size in range(1, len(letters) + 1) for index in range(size)]
    for key, (size, index) in enumerate(positions):
        original, similar, with_nul = (
            letters[:index] + c + letters[index + 1 : size] for c in (letters[index], "_", "\0")
        )
        mongo.items.insert_one(
            {"_id": key, "o": {similar: with_nul, original: original}, "s": similar}
        )
        mongo[f"size_{size}"].insert_many([{original: 1}, {similar: 2}])
    pg.create_foreign_table("items", "_id int, s text, o jsonb")
    assert pg.execute_sql("SELECT s, o FROM items ORDER BY _id") == [
        (doc["s"], {name: value.replace("\0", "␛00") for name, value in doc["o"].items()})
        for doc in mongo.items.find().sort("_id")
    ]
    pg.execute_sql("SET mongo_cdc.pushdown = off")
    for size in range(1, len(letters) + 1):
        pg.create_foreign_table(
            f"size_{size}", f"_id text, {letters[:size]} int, x jsonb OPTIONS (metadata 'extra')"
        )
        assert pg.execute_sql(f"SELECT sum({letters[:size]}), count(x) FROM size_{size}") == [
            (size, size)
        ]


def test_decoded_numbers_match_postgresql_binary_format(pg, mongo):
    rng = random.Random(1)
    integers = [0, 1, 9999, 10**4, 10**8, 10**18, 2**63 - 1, -(2**63)]
    integers += [rng.getrandbits(rng.randrange(1, 63)) * rng.choice([1, -1]) for _ in range(300)]
    doubles = [-0.0, 1e9, 1e300, 5e-324] + [n / 10 ** rng.randrange(9) for n in integers]
    decimals = [
        d.Decimal(f"{digits}e{exponent}")
        for digits in integers + [2**64 - 1, 2**64, 10**33]
        for exponent in (rng.randrange(-9, 9), rng.randrange(-300, 300))
    ]
    values = integers + doubles + list(map(Decimal128, decimals))
    mongo.items.insert_many({"_id": key, "n": n, "a": [n]} for key, n in enumerate(values))
    pg.create_foreign_table("items", "_id int, n numeric, a jsonb")
    is_binary_equal = "record_image_eq(ROW(n, a), ROW(n::text::numeric, a::text::jsonb))"
    expected = integers + [d.Decimal(repr(n)) for n in doubles] + decimals
    assert pg.execute_sql(f"SELECT n, {is_binary_equal} FROM items ORDER BY _id") == [
        (n, True) for n in expected
    ]


def test_distinct_ids_have_distinct_text_forms(pg, mongo):
    oid, one, two = bytes(range(12)), (b"a", d.make_integer(1)), (b"b", d.make_integer(2))
    keys = [
        (d.make_null(), "null"),
        (d.make_string(b"null"), '"null"'),
        (d.make_integer(1), '{"$numberLong": "1"}'),
        (d.make_double(2.0), '{"$numberLong": "2"}'),
        (d.make_string(b"1"), "1"),
        (d.make_object_id(oid), oid.hex()),
        (d.make_string(oid.hex().encode()), f'"{oid.hex()}"'),
        (d.make_string(b"a\0x"), '"a␛00x"'),
        (d.make_string(b"a\0y"), '"a␛00y"'),
        (d.make_string("a␛00x".encode()), "a␛00x"),
        (d.make_document([one, two]), '{"a": 1, "b": 2}'),
        (d.make_document([two, one]), '{"b": 2, "a": 1}'),
        (d.make_string(b'{"a": 1, "b": 2}'), r'"{\"a\": 1, \"b\": 2}"'),
        (d.make_date(0), '{"$date": "1970-01-01T00:00:00Z"}'),
    ]
    keys += [(key, json.dumps(key.json)) for key in (d.make_binary(bytes(16), n) for n in (3, 4))]
    insert_raw_documents(
        mongo.items,
        *([(b"_id", key), (b"n", d.make_integer(n))] for n, (key, _) in enumerate(keys)),
    )
    pg.create_foreign_table("items", "_id text OPTIONS (bson_type 'objectId'), n int")
    assert pg.fetch_column("SELECT _id FROM items ORDER BY n") == [id_text for _, id_text in keys]
    for n, (_, id_text) in enumerate(keys):
        assert pg.fetch_column("SELECT n FROM items WHERE _id = %s", id_text) == [n]


def test_id_type_mismatch_raises_error_even_with_extra_column(pg, mongo):
    mongo.items.insert_many([{"_id": 1}, {"_id": "k"}])
    pg.create_foreign_table("items", "_id bigint, extra jsonb OPTIONS (metadata 'extra')")
    with raises("data_exception", match="string as bigint.*Declare the column as text"):
        pg.execute_sql("TABLE items")


@pytest.fixture
def field_names(deployment):
    return d.get_storable_names(deployment)


COLUMN_TYPES = [
    "smallint",
    "bigint",
    "double precision",
    "numeric",
    "boolean",
    "timestamptz",
    "jsonb",
]
COLUMN_TYPES += ["bytea", "bigint[]", "numeric[]"]


@pytest.mark.parametrize("seed", range(3))
def test_random_values_are_preserved_in_column_or_extra(pg, mongo, field_names, seed):
    rng = random.Random(seed)
    column_types = [(type, None) for type in COLUMN_TYPES] + [
        ("uuid", "uuid"),
        ("text[]", "string"),
    ]
    column_types += [("text", bson_type) for bson_type in ("string", "objectId", "long", "date")]
    columns = {
        (b"c%d" % i,): d.Column(f"c{i}", type, bson_type)
        for i, (type, bson_type) in enumerate(column_types)
    }
    documents = {}
    for n in range(400):
        fields = [(name, d.generate_value(rng, field_names)) for (name,) in columns]
        fields += [(rng.choice(field_names[:9] + [b"c1"]), d.generate_value(rng, field_names))]
        documents[n] = d.make_document(
            [(b"_id", d.make_integer(n)), (b"n", d.make_integer(n))] + fields
        )
    mongo.items.insert_many(map(d.to_raw_document, documents.values()))

    columns[b"n",] = d.Column("n", "bigint", None)
    column_definitions = [
        f"{c.name} {c.type} " + pg.format_options({"bson_type": c.bson_type} if c.bson_type else {})
        for c in columns.values()
    ]
    pg.create_foreign_table(
        "items", ", ".join(column_definitions) + ", _extra jsonb OPTIONS (metadata 'extra')"
    )
    d.assert_rows_match_documents(
        pg.fetch_column("SELECT to_jsonb(i)::text FROM items i"), documents, columns
    )


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_imported_table_preserves_all_fields(pg, mongo, field_names, seed, flatten):
    rng = random.Random(seed)
    generators = {
        name: d.make_value_generator(rng, field_names) for name in field_names if name[:1] != b"$"
    }
    documents = {}
    for n in range(200):
        fields = [(name, generate()) for name, generate in generators.items() if rng.random() < 0.8]
        documents[n] = d.make_document(
            [(b"_id", d.make_integer(n)), (b"n", d.make_integer(n))] + fields
        )
    mongo.items.insert_many(map(d.to_raw_document, documents.values()))

    options = {"scan_flatten_nested_columns_enabled": flatten}
    pg.execute_sql(
        f"IMPORT FOREIGN SCHEMA {mongo.name} FROM SERVER mongo INTO public"
        f" {pg.format_options(options)}"
    )
    described = pg.execute_sql(
        "SELECT field, column_name, data_type, bson_type"
        " FROM mongo_cdc.describe('mongo', %s, 'items', %s) WHERE field <> '_id'",
        mongo.name,
        options,
    )
    columns = {d.parse_field_path(field): d.Column(*rest) for field, *rest in described}
    d.assert_rows_match_documents(
        pg.fetch_column("SELECT to_jsonb(i)::text FROM items i"), documents, columns
    )


def test_random_field_path_is_read_or_rejected(pg, mongo):
    rng = random.Random(1)
    mongo.items.insert_one({"a": {"0": [{"a": 1}, 2], "": {"a": 3}}, "0": [[4]]})
    pg.create_foreign_table(
        "items", "v jsonb OPTIONS (field 'a'), e jsonb OPTIONS (metadata 'extra')"
    )
    outcomes = set()
    for _ in range(300):
        path = "".join(rng.choices(["a", "0", ".", ".", "\\", "\\e", "\\x", "ff", ",", "$"], k=4))
        try:
            pg.execute_sql("ALTER FOREIGN TABLE items ALTER v OPTIONS (SET field %s)", path)
        except pg.connection.DataError as error:
            assert "empty component" in str(error)
            outcomes.add("rejected")
        else:
            assert pg.execute_sql("SELECT v FROM items") == pg.execute_sql(
                "SELECT v FROM (TABLE items OFFSET 0) i"
            )
            assert pg.fetch_value("SELECT e ? '_id' FROM items")
            outcomes.add("read")
    assert outcomes == {"read", "rejected"}


def test_deeply_nested_and_large_documents_are_decoded(pg, mongo):
    nested_value = 1
    for _ in range(170):
        nested_value = {"a": nested_value}
    mongo.items.insert_many([{"_id": 1, "v": nested_value}, {"_id": 2, "v": [0.5] * 900_000}])
    pg.create_foreign_table("items", "_id int, v jsonb")
    pg.create_foreign_table(
        "lists", "_id int, v numeric[]", collection="items", filter='{"_id": 2}'
    )
    assert pg.fetch_value("SELECT v FROM items WHERE _id = 1") == nested_value
    assert pg.fetch_value("SELECT jsonb_array_length(v) FROM items WHERE _id = 2") == 900_000
    assert pg.fetch_value("SELECT cardinality(v) FROM lists WHERE _id = 2") == 900_000


def test_filter_option_with_and_keeps_sibling_conditions(pg, mongo):
    """Combining the filter with a pushed-down condition must not flatten away "b"."""
    mongo.items.insert_many({"_id": n, "a": n % 2, "b": n % 3} for n in range(12))
    pg.create_foreign_table("items", "_id int", filter='{"$and": [{"a": 0}], "b": 0}')
    assert pg.fetch_column("SELECT _id FROM items WHERE _id > 0") == [6]
