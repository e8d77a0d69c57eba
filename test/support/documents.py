"""Generates random BSON of every type, with each value's expected form in PostgreSQL.

The bytes are encoded here because drivers reject some valid documents. This module shares no
code with the extension's converter, so it serves as an independent reference implementation.
"""

import base64
import json
import math
import re
import struct
import uuid
from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

from bson.decimal128 import Decimal128
from bson.raw_bson import RawBSONDocument

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
NUMERIC_BSON_TYPES = {"int", "long", "double", "decimal", "number"}
TYPE_WRAPPER_KEYS = {"$oid", "$date", "$numberLong"}


@dataclass
class Value:
    bson_type: str  # a value of the option bson_type
    type_code: int
    payload: bytes
    json: Any  # expected in a jsonb column
    text: str | None = None  # expected in a text column; None means the JSON text
    native: Any = None  # a Decimal, a datetime, bytes, elements or fields


def parse_json(text):
    return json.loads(text, parse_float=Decimal, parse_int=Decimal)


def escape_bytes(raw):
    text = raw.decode(errors="surrogateescape")
    text = re.sub("␛(?=[0-9A-F]{2})", "␛E2␛90␛9B", text)
    return re.sub("[\0\udc80-\udcff]", lambda match: f"␛{ord(match[0]) & 255:02X}", text)


def to_json_key(name):
    text = escape_bytes(name)
    return "␛24" + text[1:] if text in TYPE_WRAPPER_KEYS else text


def encode_string(raw):
    return struct.pack("<i", len(raw) + 1) + raw + b"\0"


def encode_document(fields):
    body = b"".join(
        bytes([value.type_code]) + name + b"\0" + value.payload for name, value in fields
    )
    return struct.pack("<i", len(body) + 5) + body + b"\0"


def make_null():
    return Value("null", 10, b"", None)


def make_boolean(value):
    return Value("bool", 8, bytes([value]), value, str(value).lower())


def make_integer(number, force_long=False):
    bson_type, type_code, struct_format = (
        ("long", 18, "<q") if force_long or abs(number) >= 2**31 else ("int", 16, "<i")
    )
    return Value(
        bson_type,
        type_code,
        struct.pack(struct_format, number),
        number,
        str(number),
        Decimal(number),
    )


def make_double(number):
    exact = Decimal(repr(number))
    json_value = number if math.isfinite(number) else {"$numberDouble": str(exact)}
    return Value("double", 1, struct.pack("<d", number), json_value, native=exact)


def make_decimal(text):
    number = Decimal128(text)
    return Value("decimal", 19, number.bid, {"$numberDecimal": str(number)}, native=Decimal(text))


def make_string(raw):
    return Value(
        "string", 2, encode_string(raw), escape_bytes(raw), raw.decode(errors="surrogateescape")
    )


def make_object_id(raw):
    return Value("objectId", 7, raw, {"$oid": raw.hex()}, raw.hex())


def make_date(millis):
    value = Value("date", 9, struct.pack("<q", millis), {"$date": {"$numberLong": str(millis)}})
    if abs(millis) < 6 * 10**13:
        value.native = EPOCH + timedelta(milliseconds=millis)
        value.text = value.native.isoformat(timespec="milliseconds")[:-6].removesuffix(".000") + "Z"
        if millis >= 0:
            value.json = {"$date": value.text}
    return value


def make_binary(raw, subtype):
    json_value = {
        "$binary": {"base64": base64.b64encode(raw).decode(), "subType": f"{subtype:02x}"}
    }
    value = Value("binData", 5, struct.pack("<iB", len(raw), subtype) + raw, json_value, native=raw)
    if subtype == 4:
        value.bson_type, value.text = "uuid", str(uuid.UUID(bytes=raw))
    return value


def make_array(elements):
    payload = encode_document((str(i).encode(), element) for i, element in enumerate(elements))
    return Value("array", 4, payload, [element.json for element in elements], native=elements)


def iterate_json_keys(fields):
    """Yields (jsonb key, name, value) for `fields`. Duplicate names get a numeric suffix."""
    name_counts = Counter()
    for name, value in fields:
        name_counts[name] += 1
        suffix = f"␛00{name_counts[name]}" if name_counts[name] > 1 else ""
        yield to_json_key(name) + suffix, name, value


def make_document(fields):
    json_value = {key: value.json for key, _, value in iterate_json_keys(fields)}
    return Value("object", 3, encode_document(fields), json_value, native=fields)


def to_raw_document(value):
    return RawBSONDocument(value.payload)


def generate_integer(rng):
    boundary = rng.choice([0, 0, 0, 2**31, 2**53, 2**63 - 9]) * rng.choice([1, -1])
    return make_integer(boundary + rng.randint(-8, 8), force_long=rng.random() < 0.3)


def generate_double(rng):
    edge_cases = [math.nan, math.inf, -math.inf, 5e-324, 1.7976931348623157e308, 1e22, 3.0]
    random_bits = struct.unpack("<d", rng.randbytes(8))[0]
    return make_double(
        rng.choice([rng.randint(-999, 999) / 100, random_bits, rng.choice(edge_cases)])
    )


def generate_decimal(rng):
    full_precision = f"{rng.randint(-10**34 + 1, 10**34 - 1)}E{rng.randint(-60, 60)}"
    return make_decimal(
        rng.choice([full_precision, f"{rng.randint(0, 99)}.50", "NaN", "-Infinity", "1E+6000"])
    )


def generate_string(rng):
    plain = [b"a", b"word ", b"1", "é".encode(), "😀".encode(), b'"', b"\\", b"'", b"{", b"\n"]
    edge_cases = [b"\0", b"\xc3(", b"\xff", b"\xed\xa0\x80", "␛".encode(), "␛00".encode()]
    return make_string(
        b"".join(rng.choices(plain + edge_cases * (rng.random() < 0.2), k=rng.randint(0, 9)))
    )


def generate_date(rng):
    typical_millis = rng.randint(-(10**12), 4 * 10**12)
    return make_date(
        rng.choice(
            [typical_millis, typical_millis, typical_millis // 1000 * 1000, -1, 2**63 - 1, -(2**63)]
        )
    )


def generate_uncommon_value(rng):
    oid, time = make_object_id(rng.randbytes(12)), rng.randrange(2**32)
    scope = make_document([(b"x", make_integer(1))])
    code_with_scope = encode_string(b"f()") + scope.payload
    regex = {"$regularExpression": {"pattern": "^a", "options": "i"}}
    pointer = {"$dbPointer": {"$ref": "c", "$id": oid.json}}
    timestamp = {"$timestamp": {"t": time, "i": 1}}
    uncommon_values = [
        Value("undefined", 6, b"", {"$undefined": True}),
        Value("regex", 11, b"^a\0i\0", regex, "/^a/i"),
        Value("dbPointer", 12, encode_string(b"c") + oid.payload, pointer),
        Value("javascript", 13, encode_string(b"f()"), {"$code": "f()"}, "f()"),
        Value("symbol", 14, encode_string(b"s"), {"$symbol": "s"}, "s"),
        Value(
            "javascriptWithScope",
            15,
            struct.pack("<i", len(code_with_scope) + 4) + code_with_scope,
            {"$code": "f()", "$scope": scope.json},
        ),
        Value("timestamp", 17, struct.pack("<II", 1, time), timestamp),
        Value("minKey", 255, b"", {"$minKey": 1}),
        Value("maxKey", 127, b"", {"$maxKey": 1}),
    ]
    return rng.choice(uncommon_values)


SCALAR_GENERATORS = [
    lambda rng: make_integer(rng.randint(-99, 99)),
    generate_integer,
    generate_double,
    generate_decimal,
    generate_string,
    generate_date,
    generate_uncommon_value,
    lambda rng: make_null(),
    lambda rng: make_boolean(rng.random() < 0.5),
    lambda rng: make_object_id(rng.randbytes(12)),
    lambda rng: make_binary(rng.randbytes(16), 4),
    lambda rng: make_binary(rng.randbytes(rng.choice([0, 5, 16])), rng.choice([0, 0, 0, 128])),
]

FIELD_NAMES = [
    name.encode() for name in "a b c Qty qty xmin _extra select it's é x,y \\ ␛00".split()
]
FIELD_NAMES += [b"", b"two words", b"n" * 63 + b"1", b"n" * 63 + b"2", b"bad\xff"]


def get_storable_names(deployment):
    allows_dots_and_dollars = deployment.client.server_info()["versionArray"] >= [5]
    return FIELD_NAMES + [b"a.b", b"$p", b"$oid"] * allows_dots_and_dollars


def generate_value(rng, names=FIELD_NAMES, depth=0):
    selector = rng.random()
    if selector < 0.7 or depth > 2:
        return rng.choice(SCALAR_GENERATORS)(rng)
    if selector < 0.8:
        generate_scalar = rng.choice(SCALAR_GENERATORS)
        return make_array([generate_scalar(rng) for _ in range(rng.randint(0, 3))])
    children = [generate_value(rng, names, depth + 1) for _ in range(rng.randint(0, 3))]
    return (
        make_array(children)
        if selector < 0.85
        else make_document([(rng.choice(names), v) for v in children])
    )


def make_value_generator(rng, names):
    """Returns a generator function for one field: one dominant type and a fraction of outliers."""
    generate_scalar, generate_other = rng.choices(SCALAR_GENERATORS, k=2)
    subfield_names = rng.sample(names, 2)
    generate_typical = rng.choice(
        [generate_scalar] * 4
        + [lambda rng: make_array([generate_scalar(rng) for _ in range(rng.randint(0, 3))])]
        + [
            lambda rng: make_document(
                [
                    (subfield_names[0], generate_scalar(rng)),
                    (subfield_names[1], generate_other(rng)),
                ]
            )
        ]
    )
    outlier_fraction = rng.choice([0, 0, 0.03, 0.3])
    return lambda: (
        generate_value(rng, names) if rng.random() < outlier_fraction else generate_typical(rng)
    )


@dataclass
class Column:
    name: str
    type: str
    bson_type: str | None


def number_equals(value, column_value):
    if value.bson_type not in NUMERIC_BSON_TYPES or isinstance(column_value, (bool, list, dict)):
        return False
    if isinstance(value.json, float):
        return float(column_value) == value.json
    return Decimal(column_value) == value.native or (
        Decimal(column_value).is_nan() and value.native.is_nan()
    )


def json_equals(a, b):
    """Like ==, but true differs from 1, and a double equals any decimal that rounds to it."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(json_equals(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(json_equals, a, b))
    if isinstance(a, Decimal) and isinstance(b, float):
        return float(a) == b
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def is_lossless(column, column_value, value):
    """Returns whether `column_value`, as output by to_jsonb(), fully represents `value`."""
    if column.type == "jsonb":
        return json_equals(column_value, value.json)
    if column_value is None or value.bson_type == "null":
        return column_value is None and value.bson_type == "null"
    if column.type.endswith("[]"):
        is_flat = not any(isinstance(part, list) for part in column_value)
        element = Column(column.name, column.type[:-2], column.bson_type) if is_flat else column
        return (
            value.bson_type == "array"
            and len(column_value) == len(value.native)
            and all(is_lossless(element, *pair) for pair in zip(column_value, value.native))
        )
    if column.type == "text":
        if value.bson_type in NUMERIC_BSON_TYPES:
            return column.bson_type in NUMERIC_BSON_TYPES and number_equals(value, column_value)
        if value.bson_type != column.bson_type:
            return False
        return (
            json_equals(parse_json(column_value), value.json)
            if value.text is None
            else column_value == value.text
        )
    if column.type.startswith("timestamp"):
        return value.bson_type == "date" and datetime.fromisoformat(column_value) == value.native
    if column.type == "bytea":
        return (
            value.payload[4:] == b"\0" + bytes.fromhex(column_value[2:])
            and value.bson_type == "binData"
        )
    if column.type == "uuid":
        return value.bson_type == "uuid" and column_value == value.text
    if column.type == "boolean":
        return column_value is value.json
    return number_equals(value, column_value)


def parse_field_path(field):
    """Returns the components of `field`, a value of the option "field", as bytes."""
    escapes = {b"e": b"", b".": b".", b"\\": b"\\"}

    def unescape(match):
        return escapes[match[1]] if len(match[1]) == 1 else bytes.fromhex(match[1][1:].decode())

    components = re.findall(rb"(?:\\.|[^.\\])+", field.encode())
    return tuple(re.sub(rb"\\(x..|.)", unescape, component) for component in components)


def assert_fields_preserved(fields, row, extra, columns, parent=()):
    """Asserts that each of `fields` is in its column of `row` or in `extra`, and nothing else is.

    `columns` maps paths to Columns. Returns the paths of the visited fields.
    """
    extra, visited_paths, expected_extra_fields = dict(extra or {}), set(), []
    for _, name, value in iterate_json_keys(fields):
        path = parent + (name,)
        is_first, column = path not in visited_paths, columns.get(path)
        visited_paths.add(path)
        if is_first and path == (b"_id",):
            extra.pop("_id", None)
        elif is_first and column and is_lossless(column, row[column.name], value):
            continue
        elif is_first and not column and any(other[: len(path)] == path for other in columns):
            if value.bson_type == "object" and value.native:
                is_duplicate = sum(name == other for other, _ in fields) > 1
                nested_extra = extra.get(to_json_key(name))
                try:
                    visited_paths |= assert_fields_preserved(
                        value.native, row, nested_extra, columns, path
                    )
                    if nested_extra is not None:
                        expected_extra_fields.append((name, Value("", 0, b"", nested_extra)))
                except AssertionError:
                    if not is_duplicate:
                        raise
                    visited_paths |= assert_fields_preserved(value.native, row, None, columns, path)
            elif value.bson_type != "null":
                expected_extra_fields.append((name, value))
        else:
            expected_extra_fields.append((name, value))
    expected_extra = {key: value.json for key, _, value in iterate_json_keys(expected_extra_fields)}
    assert json_equals(
        extra, expected_extra
    ), f"row {row}\nactual extra: {extra}\nexpected extra: {expected_extra}"
    return visited_paths


def assert_rows_match_documents(rows, documents, columns):
    """Asserts that `rows`, as JSON text, represent `documents`, which is keyed by field "n"."""
    rows = {int(row["n"]): row for row in map(parse_json, rows)}
    assert sorted(rows) == sorted(documents)
    for n, row in rows.items():
        visited_paths = assert_fields_preserved(documents[n].native, row, row["_extra"], columns)
        for path, column in columns.items():
            assert (
                path in visited_paths or row[column.name] is None
            ), f"{column.name} has no source field in {row}"
