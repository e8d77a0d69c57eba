"""Seeded random options, connection strings and patterns give a result or an ordinary error."""

import random
import re

import psycopg2
import pytest

from support import raises

FRAGMENTS = [
    *"\\.,*+?|()[]{}^$\"':/@&=%- \t\né😀",
    *["", "0", "-1", "1e9", "2147483647", "9" * 30, "ms", "true", "a", "_id", "%00", "%2F", "%ff"],
    *['["', '"]', '{"a":', "(?i)", "{255}", "[::1]", ".sock", "mongodb://", "mongodb+srv://"],
    "x" * 300,
]
# Only options that can neither change the host nor access credentials.
CONNECTION_OPTIONS = """appName authSource compressors connectTimeoutMS directConnection
    heartbeatFrequencyMS localThresholdMS maxStalenessSeconds readPreference readPreferenceTags
    replicaSet socketCheckIntervalMS socketTimeoutMS srvMaxHosts zlibCompressionLevel timeoutMS
    retryReads retryWrites maxAdaptiveRetries serverSelectionTryOnce""".split()
VALID_VALUES = ["zlib", "zstd,snappy", "secondary", "nearest", "dc:a", "false", "rs0", "500", "90"]


def generate_text(generator):
    return "".join(generator.choices(FRAGMENTS, k=generator.choice([1, 1, 2, 3, 8])))


def try_statement(pg, statement):
    """Returns whether `statement` succeeds. It must not end the session or raise class XX."""
    try:
        pg.execute_sql(statement)
    except psycopg2.Error as error:
        assert error.pgcode and not error.pgcode.startswith("XX"), (statement, error)
        return False
    return True


def test_random_option_raises_no_internal_error(extension_pg):
    """Only the validator runs, so no connection is opened."""
    generator = random.Random(1)
    names = extension_pg.fetch_column("SELECT name FROM mongo_cdc.options")
    names += ["uri", "hosts", "collection", "database", "exclude_fields", "filter", "field"] * 10
    validate = "SELECT mongo_cdc.validator(%s, %s::regclass)"
    outcomes = set()
    for _ in range(3000):
        name = generator.choice([generate_text(generator), *generator.choices(names, k=9)])
        start = generator.choice(["", "mongodb://db.invalid", "mongodb://db.invalid/?appName="])
        option = f"{name}={start if name == 'uri' else ''}{generate_text(generator)}"
        for catalog in ("pg_foreign_server", "pg_foreign_table", "pg_attribute"):
            statement = extension_pg.cursor().mogrify(validate, [[option], catalog]).decode()
            outcomes.add(try_statement(extension_pg, statement))
    assert outcomes == {True, False}


def test_random_password_in_uri_is_rejected_and_not_logged(extension_pg):
    generator = random.Random(2)
    for _ in range(500):
        password = "SECRET".join(generate_text(generator) for _ in range(3))
        suffix = generator.choice(["", "/", "/store?appName=a@b", "?tls=true"])
        with raises(match="user name or password") as error:
            extension_pg.create_server("s", uri=f"mongodb://app:{password}@db.invalid{suffix}")
        assert "SECRET" not in error.text
    assert "SECRET" not in extension_pg.read_log()


def test_random_connection_options_raise_no_internal_error(pg, deployment):
    generator = random.Random(3)
    outcomes = []
    pg.execute_sql(
        "ALTER SERVER mongo OPTIONS (connection_options ''); SET statement_timeout = '100ms'"
    )
    for _ in range(400):
        values = [
            generator.choice(FRAGMENTS + VALID_VALUES * 3) for _ in range(generator.randint(1, 3))
        ]
        query = "&".join(f"{generator.choice(CONNECTION_OPTIONS)}={value}" for value in values)
        options = pg.format_options({"connection_options": query}).replace("(", "(SET ", 1)
        ping = """SELECT mongo_cdc.command('mongo', 'admin', '{"ping": 1}')"""
        outcomes.append(try_statement(pg, f"ALTER SERVER mongo {options}; {ping}"))
    assert 20 < sum(outcomes) < 380


@pytest.mark.parametrize("seed", [4, 5])
def test_random_pattern_matches_like_python_fullmatch(pg, mongo, seed):
    generator = random.Random(seed)
    names = ["a", "ab", "a.b", "b-a", "aab", "B", "a+b"]
    for name in names:
        mongo[name].insert_one({})
    pg.create_foreign_table(
        "names", "name text OPTIONS (metadata 'collection_name')", collection="a"
    )
    atoms = ["a", "b", "B", "a*", "b?", ".", ".*", r"\.", r"\+", "-", "[ab]+", "(a|b)", "|"]
    for _ in range(60):
        pattern = "".join(generator.choices(atoms, k=generator.randint(1, 3))) + "x?"
        pg.execute_sql("ALTER FOREIGN TABLE names OPTIONS (SET collection %s)", pattern)
        expected = [name for name in names if re.fullmatch(pattern, name)]
        assert sorted(pg.fetch_column("TABLE names")) == sorted(expected), pattern
