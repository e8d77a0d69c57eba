"""Assertions that poll for a condition or expect an SQL error."""

import re
import time
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Callable, Iterator

import psycopg2
import psycopg2.errorcodes

_TRUTHY = object()


def wait_until(get_value: Callable[[], Any], equals: Any = _TRUTHY, timeout: float = 30) -> Any:
    """Polls `get_value` until its result is truthy, or equal to `equals`; returns the result."""
    deadline = time.monotonic() + timeout
    delay = 0.01
    while True:
        value = get_value()
        if value if equals is _TRUTHY else value == equals:
            return value
        if time.monotonic() > deadline:
            expectation = "" if equals is _TRUTHY else f", not {equals!r}"
            raise AssertionError(f"after {timeout} s the value is {value!r}{expectation}")
        time.sleep(delay)
        delay = min(delay * 1.5, 0.2)


@contextmanager
def raises(sqlstate: str | None = None, match: str = "") -> Iterator[SimpleNamespace]:
    """Expects an SQL error, by code or condition name, whose whole text matches `match`.

    After the block, the yielded object has the attributes `text` and `diag` (from psycopg2).
    """
    caught = SimpleNamespace()
    try:
        yield caught
    except psycopg2.Error as error:
        caught.text, caught.diag = str(error), error.diag
        assert error.pgcode, f"the connection failed: {error}"
        if sqlstate:
            code = getattr(psycopg2.errorcodes, sqlstate.upper(), sqlstate)
            assert error.pgcode == code, f"SQLSTATE {error.pgcode}, not {sqlstate}: {error}"
        assert re.search(match, caught.text, re.DOTALL), f"no {match!r} in: {error}"
    else:
        raise AssertionError(f"expected error {sqlstate or match!r}, but none was raised")
