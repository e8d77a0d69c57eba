"""Random queries over documents of mixed types return the same rows with pushdown on and off."""

import json
import math
import os
import random
import re
from collections import Counter
from datetime import datetime, timedelta

import bson
import psycopg2
import pytest
from bson import Binary, Code, DBRef, Decimal128, Int64, MaxKey, MinKey, ObjectId, Regex, Timestamp
from bson.raw_bson import RawBSONDocument

QUERY_COUNT = int(os.environ.get("QUERIES", 500))

HEX = [f"65{n:02x}" + "0a" * 10 for n in (0, 9, 10, 170, 255)]
UUID = "0a1b2c3d-0000-4000-8000-00000000000f"
UUID_BYTES = bytes.fromhex(UUID.replace("-", ""))
NOON = datetime(2024, 5, 1, 12)
MIDNIGHT = datetime(2024, 5, 1)

INTEGERS = [0, 1, 2, 5, -3, 7, Int64(5), Int64(40000)]
DECIMALS = [Decimal128(text) for text in "0.1 0.10 5 19.99 -2.5 1E+3 0.3".split()]
DOUBLES = [0.1, 5.0, 19.99, -2.5, 0.3, 1.5, 0.1 + 0.2, 7]
STRINGS = ["", "a", "A", "ab", "aB", "abc", "b", "B", "é", "$s", "5", "a%", "a.c", "true", HEX[0]]
DATES = [NOON, MIDNIGHT, NOON + timedelta(milliseconds=1), datetime(1969, 12, 31, 23, 59, 59)]
# In each zone, the UTC offset changes near one of these instants. The last repeats a date.
TRANSITIONS = [datetime(2024, 11, 3, 6), datetime(2024, 4, 6, 15), datetime(2011, 12, 30, 10)]
TRANSITIONS += [datetime(2006, 10, 29, 2, 31)]
ZONES = ["America/New_York", "Australia/Lord_Howe", "Pacific/Apia", "America/St_Johns", "UTC"]
TRANSITION_DATES = [
    instant + timedelta(minutes=minutes)
    for instant in TRANSITIONS
    for minutes in [-300, -61, -31, -1, 0, 29, 58, 60, 600]
]
WORDS = [
    "Istanbul",
    "İstanbul",
    "ıs",
    "I\u0307s",
    "\u212aey",
    "key",
    "a\nb",
    "a.c",
    "Éa",
    "ab",
    "5",
]
BINARIES = [Binary(UUID_BYTES, subtype) for subtype in [0, 2, 3, 4, 128]] + [b"", b"a"]
JSON_NUMBERS = [*INTEGERS, 0.1, 0.3, 5.0, 4.5, 5.4, 6.5, 19.99, Int64(2**53 + 1)]
OUTLIERS = [
    *[
        Int64(2**53 + 1),
        Int64(2**62),
        Int64(2**63 - 1),
        2.0**53,
        2.0**62,
        2.0**70,
        1e300,
        -0.0,
    ],
    *[math.nan, math.inf, -math.inf, Decimal128("NaN"), Decimal128("-Infinity")],
    *[Decimal128(str(2**70)), Decimal128("0.1000000000000000055511151231257827")],
    *[[], [None], [5], [1, 9], ["a"], [[5]], [NOON], [True], [{"n": 5}, {"0": 5}]],
    *[{}, {"n": 5}, {"0": 5}, True, False, MinKey(), MaxKey(), Code("a"), Regex("^a", "i")],
    *[Timestamp(1714564800, 0), Timestamp(1714564800, 3), Timestamp(1714521600, 1)],
    *[Binary(UUID_BYTES, 4), Binary(UUID_BYTES, 5), UUID, UUID.upper(), UUID.replace("-", "")],
    UUID.replace("a", "A"),
    *["a\0", "a\0b", "ab\0", "\0", "a\ufffd", "null", "[5]", "2024-05-01T12:00:00Z"],
    *["a~", "ab~", "~", Code("ab"), MaxKey()],
    *[[["a"], ["b"]], [["a"], "b"], ["ab~", 5], [[]], [[NOON]], {"k": [{"k": "a"}]}, "a\u241b00"],
    *[DBRef("a", "5"), DBRef("a", [5])],
    *INTEGERS[:4] + DECIMALS + DOUBLES + STRINGS[:6] + DATES + [ObjectId(HEX[0])],
]

NUMBERS = "0 1 5 -3 7 40000 0.1 0.3 19.99 1.5 -2.5 1000 9007199254740993 4611686018427387904"
EXTREME_NUMBERS = "'NaN' 'Infinity' '-Infinity' 1180591620717411303424 1.180591620717411e21 1e300"
EXTREME_NUMBERS += " 0.30000000000000004 0.1000000000000000055511151231257827 0." + "3" * 36
TEXTS = [*STRINGS, *HEX, UUID, HEX[0].upper(), "5.0", "0.10", "NaN", "[5]", "[]", "{}", "null"]
TEXTS += ['{"n": 5}', '"null"', "/^a/i", "a\ufffd", "2024-05-01T12:00:00Z", '{"$ne": 1}', "1"]
TEXTS += ['{"$minKey": 1}', UUID.replace("-", "")]
TIMES = ["2024-05-01", "2024-05-01 12:00", "2024-05-01 12:00:00.0005", "2024-05-01 12:00:00.001"]
TIMES += ["2024-05-02", "1969-12-31 23:59:59", "2024-05-01 08:00", "infinity", "-infinity"]
PATTERNS = "a% ab% A% a_ a%c %b a\\% 5% 65% 6500% t% é% 2024% [% {% n% -% N% 0a1b% a.% /% abc I%"
PATTERNS += ' %a% % _ %5% a%b% %]  is% %s_a% KEY _ey éa %00% a_b %\ufffd %0a %Z İ% %n"% ab_ 5_ 5é'
REGEXES = r"^a ^ab?$ ^(a|b) ^A.c ^a\.c b$ ^is ^key$ (?i)^a ^65[0-9] ^\[ ^é ^5|^a ^a*"
TIMES += [f"{instant:%F %R}" for instant in TRANSITION_DATES[::4]]
TIMES += ["2024-11-03", "2024-11-03 01:00", "2024-04-07 01:30", "2006-10-29", "2011-12-31"]
JSON_TEXTS = ["a", "5", "5.0", "true", "null", "[5]", "a\u241b00", "ab\u241bC3", HEX[0], "0.10"]
JSON_TEXTS += ["1" + "0" * 30 + ".0", '{"n": 5}', "2024-05-01T12:00:00Z", '{"$symbol": "ab"}']
JSON_VALUES = [5, 0.1, 1e30, "a", "5", "a\u241b00", True, None, {}, [], [5], ["a"], [[5]], [None]]
JSON_VALUES += [[1, "a"], {"n": 5}, [{"n": 5}], [{"0": 5}], {"$oid": HEX[0]}, {"$minKey": 1}]
JSON_VALUES += [{"$date": "2024-05-01T12:00:00Z"}, {"$numberDecimal": "0.10"}, [{"k": "a"}]]


def cast_all(values, *types):
    return [f"({value})::{type_name}" for value in values for type_name in types]


def quote_all(texts):
    return [f"'{text}'" for text in texts]


NUMERIC_LITERALS = NUMBERS.split() + cast_all(EXTREME_NUMBERS.split(), "numeric")
FLOAT_LITERALS = cast_all(NUMBERS.split() + EXTREME_NUMBERS.split(), "float8") + cast_all(
    NUMBERS.split(), "float4"
)
TIME_LITERALS = cast_all(quote_all(TIMES), "timestamptz", "timestamp", "date")
TEXT_LITERALS = cast_all(quote_all(TEXTS), "text")
OBJECT_IDS = list(map(ObjectId, HEX))
BINARY_LITERALS = [f"'\\x{digits}'::bytea" for digits in [UUID_BYTES.hex(), "", "61", HEX[0]]]

# Column name: (declaration, conforming values, literals to compare the column with).
COLUMNS = {
    "_id": ("text", None, TEXT_LITERALS),
    "i": ("integer", INTEGERS, NUMERIC_LITERALS + FLOAT_LITERALS[:9]),
    "l": ("bigint", INTEGERS, NUMERIC_LITERALS),
    "h": ("smallint", INTEGERS[:-1], NUMERIC_LITERALS),
    "n": ("numeric", DECIMALS + INTEGERS[:3], NUMERIC_LITERALS),
    "p": ("numeric(6, 2)", DECIMALS, NUMERIC_LITERALS),
    "f": ("float8", DOUBLES, FLOAT_LITERALS),
    "r": ("real", DOUBLES[:6], FLOAT_LITERALS),
    "b": ("boolean", [True, False], ["true", "false"]),
    "s": ("text", STRINGS, TEXT_LITERALS),
    "c": ('text COLLATE "C"', STRINGS, TEXT_LITERALS),
    "v": ("varchar(24)", STRINGS, TEXT_LITERALS),
    "o": ("text OPTIONS (bson_type 'objectId')", OBJECT_IDS, TEXT_LITERALS),
    "t": ("timestamptz", DATES, TIME_LITERALS),
    "w": ("timestamp", DATES, TIME_LITERALS),
    "d": ("date", DATES, TIME_LITERALS),
    "u": ("uuid", [Binary(UUID_BYTES, 4), UUID], cast_all(quote_all([UUID, "0" * 32]), "uuid")),
    "e": ("letter", ["a", "A", "b"], cast_all(quote_all("aAb"), "letter")),
    "z": ("timestamptz", TRANSITION_DATES, TIME_LITERALS),
    "z_w": ("timestamp OPTIONS (field 'z')", None, TIME_LITERALS),
    "x": ("text", WORDS, cast_all(quote_all(WORDS), "text")),
    "y": ("bytea", BINARIES + OBJECT_IDS[:1], BINARY_LITERALS),
    "j": ("jsonb", None, []),
    "ref_id": ("integer OPTIONS (field 'ref.$id')", None, NUMERIC_LITERALS),
    "m_n": ("integer OPTIONS (field 'm.n')", None, NUMERIC_LITERALS),
    "m_s": ("text OPTIONS (field 'm.s')", None, TEXT_LITERALS),
    "a_0": ("integer OPTIONS (field 'a.0')", None, NUMERIC_LITERALS),
}

# Array column name: the column that has its element type and its conforming elements.
ARRAY_COLUMNS = {f"{name}_array": name for name in "insvotdbuey"}
TEXT_COLUMNS = ["_id", "s", "c", "v", "o", "m_s", "x"]
NUMBER_COLUMNS = ["i", "l", "h", "n", "m_n"]
SORTABLE = [name for name in COLUMNS if name != "j"]
COMPOUND_INDEXES = [["b", "i"], ["i", "t", "s"], ["z", "_id"]]
OTHER_INDEXES = ["j.k", "j.n", "ref.$id", "x", "y", "i_array", "s_array", "t_array"]
JOINABLE = [
    [*NUMBER_COLUMNS, "p", "a_0"],
    ["f", "r", "i"],
    TEXT_COLUMNS,
    list("twd"),
    "u",
    "b",
    "e",
    "y",
]
MIXED_TYPE_KEYS = [
    1,
    5.5,
    "5",
    "ab",
    "null",
    None,
    True,
    {"n": 5},
    HEX[0],
    MinKey(),
    MaxKey(),
    NOON,
]


def encode_with_legacy_values(document):
    """Turns placeholders into what pymongo cannot write: invalid UTF-8, symbol, undefined."""
    raw = re.sub(rb"(\0a?b?)~\0", b"\\1\xc3\0", bson.encode(document))
    raw = re.sub(rb"\x0d(?=[a-z]\0\x03\0\0\0ab)", b"\x0e", raw)
    return RawBSONDocument(re.sub(rb"\x7f(?=[a-z]\0)", b"\x06", raw))


def make_documents(rng, outlier_rate):
    def choose_value(conforming):
        return rng.choice(OUTLIERS if rng.random() < outlier_rate else [*conforming, None])

    keys = OBJECT_IDS + (MIXED_TYPE_KEYS if outlier_rate else [])
    keys += [ObjectId(rng.randbytes(12)) for _ in range(150)]
    for serial, key in enumerate(keys):
        fields = {
            name: choose_value(conforming)
            for name, (_, conforming, _) in COLUMNS.items()
            if conforming
        }
        fields["m"] = choose_value([{"n": choose_value(INTEGERS), "s": choose_value(STRINGS)}] * 5)
        fields["a"] = choose_value([[choose_value(INTEGERS), 2]] * 5)
        fields["ref"] = choose_value([DBRef("a", number) for number in INTEGERS])
        for name, element in ARRAY_COLUMNS.items():
            elements = [choose_value(COLUMNS[element][1]) for _ in range(rng.randrange(4))]
            fields[name] = choose_value([elements, elements, [elements] * len(elements)])
        member = rng.choice([*OUTLIERS, *STRINGS, *STRINGS, [1, "a"]])
        nested = {"k": member, "n": rng.choice(JSON_NUMBERS), "b": rng.choice([True, 0, "yes"])}
        nested["digits"] = rng.choice([1e30, 0.1, 5, "5", " 7", "NaN", None])
        nested["integer"] = rng.choice([*INTEGERS, "5", " 7", None])
        nested["t"] = rng.choice(DATES[:3] + TRANSITION_DATES)
        fields["j"] = rng.choice([nested] * 6 + [[nested], member])
        fields["unmapped"] = member
        present = {name: field for name, field in fields.items() if rng.random() < 0.9}
        yield encode_with_legacy_values({"_id": key, "serial": serial} | present)


class QueryGenerator:
    def __init__(self, rng, has_extra_column):
        self.rng = rng
        self.has_extra_column = has_extra_column
        self.parameters = []

    def make_literal(self, column):
        text = self.rng.choice(COLUMNS[column][2])
        draw = self.rng.random()
        if draw < 0.02:
            return f"NULLIF({text}, {text})"
        if draw < 0.2 and "::" in text:
            self.parameters.append(text)
            return f"${len(self.parameters)}::{text.rpartition('::')[2]}"
        return f"(SELECT {text})" if draw < 0.3 else text

    def choose_operator(self):
        return self.rng.choice(["=", "=", "<>", "<", "<=", ">", ">="])

    def make_pattern_predicate(self, operand=None):
        rng = self.rng
        operand = operand or rng.choice(TEXT_COLUMNS + ["x", "x"])
        operand += rng.choice(
            ["", "", ' COLLATE "tr-x-icu"', ' COLLATE "lt-x-icu"', ' COLLATE "C"']
        )
        if rng.random() < 0.3:
            return f"{operand} {rng.choice(['~', '~*'])} '{rng.choice(REGEXES.split())}'"
        return f"{operand} {rng.choice(['LIKE', 'ILIKE'])} '{rng.choice(PATTERNS.split())}'"

    def make_datetime_predicate(self, operand=None):
        rng = self.rng
        operand = operand or rng.choice(["z", "z", "z", "z_w", "t", "d"])
        for _ in range(rng.choice([0, 1, 1, 1, 2])):
            unit = rng.choice(["minute", "hour", "day", "week", "month", "millennium"])
            zone = rng.choice(ZONES)
            operand = rng.choice(
                [
                    f"{operand}::{rng.choice(['date', 'date', 'timestamp', 'timestamptz'])}",
                    f"date_trunc('{unit}', {operand})",
                    f"date_trunc('{unit}', {operand}, '{zone}')",
                    f"({operand} AT TIME ZONE '{zone}')",
                ]
            )
        if rng.random() < 0.15:
            return f"{operand} IN ({self.make_literal('z')}, {self.make_literal('z')})"
        return f"{operand} {self.choose_operator()} {self.make_literal('z')}"

    def make_array_predicate(self):
        rng = self.rng
        column, element = rng.choice(list(ARRAY_COLUMNS.items()))
        if rng.random() < 0.4:
            return f"{self.make_literal(element)} = ANY ({column})"
        values = f"SELECT {element} FROM copy ORDER BY serial OFFSET {rng.randrange(150)}"
        array = f"ARRAY({values} LIMIT {rng.choice([0, 1, 1, 2, 20])})"
        return f"{column} {rng.choice(['@>', '&&', '<@'])} {array}"

    def make_json_predicate(self):
        rng = self.rng
        value = rng.choice(
            ["j", "j->'k'", "j->'k'", "j['k']", "j->0", "j->0->'k'", "j #> '{k, 0}'", "j->'k'->-1"]
            + ["j->'k'->'$id'", "document->'j'->'k'", "document", "_extra->'unmapped'", "_extra"]
        )
        if "_extra" in value and not self.has_extra_column:
            value = "document->'unmapped'"
        key = rng.choice(["k", "k", "n", "0", "a", "i", "unmapped", "$oid", "$date", "$id"])
        text = rng.choice([f"({value} #>> '{{}}')", f"({value}->>'{key}')", "(j->>'k')"])
        constant = rng.choice(JSON_VALUES)
        constant = json.dumps(rng.choice([constant, {key: constant}]))
        number = rng.choice(["(j->'n')::", "(j->>'n')::", "(j->>'digits')::"])
        number += rng.choice(["numeric", "float8", "real"])
        integer = rng.choice(["(j->'n')::bigint", "(j->>'integer')::bigint"])
        return rng.choice(
            [
                lambda: f"{value} {rng.choice(['@>', '@>', '='])} '{constant}'",
                lambda: f"{value} @> '{constant}'",
                lambda: f"{value} ? '{key}'",
                lambda: f"{value} {rng.choice(['?|', '?&'])} '{{{key}, k, NULL}}'",
                lambda: f"{text} {self.choose_operator()} '{rng.choice(JSON_TEXTS)}'",
                lambda: f"{text} = '{rng.choice(JSON_TEXTS)}'",
                lambda: f"{rng.choice([text, value])} IS {rng.choice(['', 'NOT '])}NULL",
                lambda: self.make_pattern_predicate(text),
                lambda: self.make_datetime_predicate("(j->'t'->>'$date')::timestamptz"),
                lambda: f"(j->>'b')::boolean IS {rng.choice(['TRUE', 'NOT TRUE', 'FALSE'])}",
                lambda: f"{number} {self.choose_operator()} {self.make_literal('n')}",
                lambda: f"{integer} {self.choose_operator()} {self.make_literal('i')}",
            ]
        )()

    def make_multicolumn_predicate(self):
        """Returns a row comparison, a range with both bounds, or IS DISTINCT FROM."""
        rng = self.rng
        columns = rng.sample(SORTABLE, rng.choice([2, 2, 3]))
        draw = rng.random()
        if draw < 0.4:
            literals = ", ".join(map(self.make_literal, columns))
            return f"({', '.join(columns)}) {self.choose_operator()} ({literals})"
        column = columns[0]
        if draw < 0.7:
            return f"{column} BETWEEN {self.make_literal(column)} AND {self.make_literal(column)}"
        literal = rng.choice([self.make_literal] * 3 + [lambda _: "NULL"])(column)
        return f"{column} IS {rng.choice(['', 'NOT '])}DISTINCT FROM {literal}"

    def make_predicate(self):
        return self.rng.choice(
            [self.make_column_predicate] * 8
            + [self.make_json_predicate] * 4
            + [self.make_multicolumn_predicate, self.make_datetime_predicate] * 2
            + [self.make_array_predicate, self.make_pattern_predicate] * 2
        )()

    def make_column_predicate(self):
        rng = self.rng
        column = rng.choice(list(COLUMNS))
        draw = rng.random()
        if draw < 0.15 or column == "j":
            return f"{column} IS {rng.choice(['', 'NOT '])}NULL"
        if column == "b" and draw < 0.7:
            return "b " + rng.choice(["", "IS TRUE", "IS NOT TRUE", "IS FALSE", "IS UNKNOWN"])
        if column in TEXT_COLUMNS and draw < 0.35:
            return f"{column} LIKE '{rng.choice(PATTERNS.split())}'"
        if draw < 0.5:
            return f"{column} IN ({', '.join(self.make_literal(column) for _ in range(3))})"
        operator = self.choose_operator()
        return " ".join([column, operator, self.make_literal(column)][:: rng.choice([1, 1, -1])])

    def make_condition(self, depth=0):
        draw = self.rng.random()
        if draw < 0.55 or depth == 3:
            return self.make_predicate()
        if draw < 0.7:
            return f"NOT ({self.make_condition(depth + 1)})"
        parts = [self.make_condition(depth + 1), self.make_condition(depth + 1)]
        return "(" + self.rng.choice([" AND ", " OR ", " OR "]).join(parts) + ")"

    def make_where_clause(self, probability):
        return f"WHERE {self.make_condition()}" if self.rng.random() < probability else ""

    def make_filter_query(self):
        return f"SELECT serial FROM items {self.make_where_clause(1)}"

    def make_order(self, prefix=""):
        rng = self.rng
        columns = rng.choice([rng.sample(SORTABLE, 1), rng.sample(SORTABLE, 2), *COMPOUND_INDEXES])
        direction = rng.choice(["", "DESC"])
        return ", ".join(
            f"{prefix}{column} {rng.choice([direction] * 5 + [''])}"
            f" {rng.choice(['', 'NULLS FIRST', 'NULLS LAST'])}"
            for column in columns
        )

    def make_top_n_query(self):
        rng = self.rng
        query = (
            f"SELECT serial FROM items {self.make_where_clause(0.4)} ORDER BY {self.make_order()}"
        )
        if rng.random() < 0.2:
            return f"{query} FETCH FIRST 5 ROWS WITH TIES"
        limit = rng.choice([1, 3, 10, "(SELECT 4)", "(SELECT NULL::integer)"])
        return f"{query}, serial LIMIT {limit} OFFSET {rng.choice([0, 0, 2])}"

    def make_sorted_join_query(self):
        return (
            f"SELECT x.serial, y.serial FROM (SELECT * FROM items {self.make_where_clause(0.3)}) x"
            f" {self.rng.choice(['', 'LEFT'])} JOIN items y ON y.serial = x.i AND y.b"
            f" ORDER BY {self.make_order('x.')}, x.serial LIMIT 3"
        )

    def make_write_query(self):
        write = self.rng.choice(["DELETE FROM items", "UPDATE items SET serial = -serial"])
        return f"{write} {self.make_where_clause(1)} RETURNING serial"

    def make_aggregate_query(self):
        rng = self.rng
        groups = rng.sample(SORTABLE, rng.choice([0, 0, 1, 1, 2]))
        ordered = rng.choice([name for name in SORTABLE if name not in "buy"])
        calls = [
            "count(*)",
            f"count({rng.choice(list(COLUMNS))})",
            f"{rng.choice(['sum', 'avg'])}({rng.choice(NUMBER_COLUMNS)})::text",
            f"{rng.choice(['min', 'max'])}({ordered})",
        ]
        outputs = ", ".join(groups + rng.sample(calls, rng.choice([1, 2])))
        return (
            f"SELECT {outputs} FROM items {self.make_where_clause(0.6)}"
            f" GROUP BY {', '.join(groups) or '()'}"
        ).removesuffix(" GROUP BY ()") + rng.choice(["", "", " HAVING count(*) > 3"])

    def make_join_chain_query(self):
        """Returns outer joins that the planner may reorder, with nullable computed columns."""
        rng = self.rng
        query = "(SELECT * FROM copy WHERE serial < 12) t0"
        for n in range(1, 4):
            inner = f"(SELECT *, coalesce(i, 1) AS k FROM items {self.make_where_clause(0.2)}) t{n}"
            column = rng.choice(["i", "l", "serial + 1"] + ["k"] * (n > 1))
            other = f"t{rng.randrange(column == 'k', n)}.{column}"
            on = f"t{n}.serial = {other}" + rng.choice(["", f" AND t{n}.i <= t0.l"])
            query += f" {rng.choice(['', 'LEFT', 'LEFT', 'LEFT', 'FULL'])} JOIN {inner} ON {on}"
        return f"SELECT t0.serial, t1.k, t2.serial, t3.k, t3.s FROM {query}"

    def make_join_query(self):
        rng = self.rng
        groups = rng.sample(JOINABLE, rng.choice([1, 1, 2]))
        keys = [f"items.{rng.choice(group)} = x.{rng.choice(group)}" for group in groups]
        on = " AND ".join(keys).replace("x.c", 'x.c COLLATE "C"')
        inner = f"(SELECT * FROM items {self.make_where_clause(0.3)}) items"
        outer = f"(SELECT * FROM {rng.choice(['copy', 'items'])} WHERE serial < 25) x"
        return rng.choice(
            [
                f"SELECT x.serial, items.serial FROM {outer} JOIN {inner} ON {on}",
                f"SELECT x.serial, items.serial FROM {outer} LEFT JOIN {inner} ON {on}",
                f"SELECT serial FROM {outer} WHERE EXISTS (SELECT FROM {inner} WHERE {on})",
                f"SELECT serial FROM {outer} WHERE NOT EXISTS (SELECT FROM {inner} WHERE {on})",
                f"SELECT (SELECT count(*) FROM {inner} WHERE {on}) FROM {outer} WHERE serial < 4",
            ]
        )


def count_result_rows(pg, query, parameters, pushdown):
    arguments = f"({', '.join(parameters)})" if parameters else ""
    try:
        rows = pg.execute_sql(f"BEGIN; SET mongo_cdc.pushdown = {pushdown}; {query} {arguments}")
    finally:
        pg.execute_sql("ROLLBACK")
    rows = [
        [bytes(value) if isinstance(value, memoryview) else value for value in row] for row in rows
    ]
    return Counter(tuple("NaN" if value != value else value for value in row) for row in rows)


SCENARIOS = {
    "conforming": dict(outlier_rate=0),
    "conforming and indexed": dict(outlier_rate=0, indexed=True),
    "conforming with extra": dict(outlier_rate=0, extra=True),
    "few outliers": dict(outlier_rate=0.004, extra=True, key="objectId"),
    "some outliers": dict(outlier_rate=0.02, extra=True, indexed=True, key="string"),
    "many outliers": dict(outlier_rate=0.4, extra=True),
    "many outliers, indexed and cached": dict(
        outlier_rate=0.4, extra=True, indexed=True, cache="partial"
    ),
    "case-insensitive": dict(outlier_rate=0.1, extra=True, collated=True, key="long"),
}


def set_up_scenario(
    pg, mongo, rng, outlier_rate, key=None, extra=False, indexed=False, collated=False, cache="none"
):
    collation = {"collation": {"locale": "en", "strength": 1}} if collated else {}
    items = mongo.create_collection("items", **collation)
    items.insert_many(make_documents(rng, outlier_rate))
    for field in [*"ilnfrbscotdu", "serial", "m.n", "m.s", *OTHER_INDEXES] if indexed else []:
        items.create_index(field)
    for fields in COMPOUND_INDEXES if indexed and outlier_rate == 0 else COMPOUND_INDEXES[2:]:
        items.create_index([(field, 1) for field in fields])
    columns = [f"{name} {declaration}" for name, (declaration, _, _) in COLUMNS.items()]
    for name, element in ARRAY_COLUMNS.items():
        columns.append(f"{name} {COLUMNS[element][0].split(' OPTIONS')[0]}[]")
    columns += ["document jsonb OPTIONS (metadata 'document')"]
    columns += ["serial integer"] + ["_extra jsonb OPTIONS (metadata 'extra')"] * extra
    pg.execute_sql("CREATE TYPE letter AS ENUM ('b', 'a', 'A')")
    pg.create_foreign_table("items", ", ".join(columns), lookup_cache=cache)
    if key:
        pg.execute_sql("ALTER FOREIGN TABLE items ALTER _id OPTIONS (bson_type %s)", key)
    pg.execute_sql("CREATE TABLE copy AS TABLE items; ANALYZE copy")
    pg.execute_sql("SET plan_cache_mode = force_generic_plan")
    pg.execute_sql("SET enable_hashjoin = off; SET enable_mergejoin = off; SET jit = off")
    pg.execute_sql("SET cpu_operator_cost = 0.1")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_random_queries_return_same_rows_with_and_without_pushdown(pg, mongo, scenario):
    rng = random.Random(scenario)
    set_up_scenario(pg, mongo, rng, **SCENARIOS[scenario])
    choices = (
        [QueryGenerator.make_filter_query] * 10
        + [QueryGenerator.make_top_n_query] * 4
        + [QueryGenerator.make_aggregate_query] * 6
    )
    choices += [
        QueryGenerator.make_join_query,
        QueryGenerator.make_join_query,
        QueryGenerator.make_join_chain_query,
        QueryGenerator.make_sorted_join_query,
        QueryGenerator.make_write_query,
    ]
    plans = ""
    error_count = 0
    for _ in range(QUERY_COUNT):
        generator = QueryGenerator(rng, SCENARIOS[scenario].get("extra", False))
        query = rng.choice(choices)(generator)
        zone = rng.choice(ZONES)
        pg.execute_sql(f"SET timezone = '{zone}'; DEALLOCATE ALL; PREPARE query AS {query}")
        try:
            expected = count_result_rows(pg, "EXECUTE query", generator.parameters, "off")
        except psycopg2.DataError:
            # A cast failed. With pushdown, MongoDB may filter out the document that caused it.
            error_count += 1
            continue
        actual = count_result_rows(pg, "EXECUTE query", generator.parameters, "on")
        plan = str(
            count_result_rows(pg, "EXPLAIN (COSTS OFF) EXECUTE query", generator.parameters, "on")
        )
        assert actual == expected, f"{query} with {generator.parameters} in {zone}\n{plan}"
        plans += plan
    assert error_count < QUERY_COUNT / 10
    for feature in [
        *["$group", "MongoDB Probe", "MongoDB Lookup Keys", "$nin", "$or", "$regex", "$elemMatch"],
        *['"j.k"', '"z"', "ref.$id", "$binary"],
    ]:
        assert plans.count(feature) >= 5, feature


def test_conditions_match_array_that_path_selects_by_index(pg, mongo):
    mongo.items.insert_one({"_id": 1, "rows": [["a", "b"], [{"n": 5}]]})
    pg.create_foreign_table(
        "items", "_id integer, rows jsonb, first_row text[] OPTIONS (field 'rows.0')"
    )
    for condition in [
        "'b' = ANY (first_row)",
        "first_row @> '{a, b}'",
        "first_row && '{b}'",
        """rows #> '{0}' @> '"b"'""",
        "rows #> '{0}' ? 'b'",
        """rows->1 @> '[{"n": 5}]'""",
        """rows #>> '{0}' = '["a", "b"]'""",
        "rows #>> '{0}' LIKE '%b%'",
        "rows #>> '{0, 1}' = 'b'",
        "(rows->1->0->'n')::integer = 5",
    ]:
        assert pg.fetch_column(f"SELECT _id FROM items WHERE {condition}") == [1], condition


def test_sort_with_nondeterministic_collation_returns_all_ties(pg, mongo):
    owners = [ObjectId(HEX[0])] * 10 + [HEX[0].upper()] + [ObjectId(HEX[1])] * 3000
    mongo.items.insert_many({"_id": index, "owner": owner} for index, owner in enumerate(owners))
    mongo.items.create_index("owner")
    pg.execute_sql(
        "CREATE COLLATION case_insensitive"
        " (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
    )
    pg.create_foreign_table(
        "items", "_id integer, owner text OPTIONS (bson_type 'objectId') COLLATE case_insensitive"
    )
    query = "SELECT _id FROM items ORDER BY owner FETCH FIRST 2 ROWS WITH TIES"
    assert sorted(pg.fetch_column(query)) == list(range(11))


def test_null_test_within_jsonb_domain_matches_constraint_violation(pg, mongo):
    mongo.items.insert_many([{"_id": 1, "j": {"k": 1}}, {"_id": 2, "j": {"k": 1, "version": 1}}])
    pg.execute_sql("CREATE DOMAIN versioned AS jsonb CHECK (VALUE ? 'version')")
    pg.create_foreign_table(
        "items", "_id integer, j versioned, _extra jsonb OPTIONS (metadata 'extra')"
    )
    for condition in ["j IS NULL", "j->'k' IS NULL", "j->>'k' IS DISTINCT FROM '1'"]:
        assert pg.fetch_column(f"SELECT _id FROM items WHERE {condition}") == [1], condition


def test_cast_of_type_wrapper_to_another_category_returns_row(pg, mongo):
    wrapped = {
        "flag": Decimal128("1"),
        "day": Decimal128("20240501"),
        "id": ObjectId("0" * 23 + "7"),
    }
    mongo.items.insert_one({"_id": 1, "j": wrapped})
    pg.create_foreign_table("items", "_id integer, j jsonb")
    for condition in [
        "(j->'flag'->>'$numberDecimal')::boolean",
        "(j->'day'->>'$numberDecimal')::date = '2024-05-01'",
        "(j->'id'->>'$oid')::numeric = 7",
    ]:
        assert pg.fetch_column(f"SELECT _id FROM items WHERE {condition}") == [1], condition


@pytest.mark.parametrize("template", ["s <> 'a{0}'", "(s = 'b{0}' OR n > {0} OR m < -{0})"])
def test_conjunction_beyond_normalizer_comparison_limit_returns_row(pg, mongo, template):
    mongo.items.insert_many(
        [{"_id": 1, "s": "c", "n": 1000, "m": 0}, {"_id": 2, "s": "a999", "n": 999, "m": 0}]
    )
    pg.create_foreign_table("items", "_id integer, s text, n integer, m integer")
    condition = " AND ".join(map(template.format, range(1000)))
    assert pg.fetch_column(f"SELECT _id FROM items WHERE {condition}") == [1]
