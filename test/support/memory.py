"""Measures the memory use of a server process."""

import os
import re
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator


@contextmanager
def assert_memory_growth_below(pid: int, megabytes: int) -> Iterator[None]:
    """Asserts that the block raises the peak RSS of process `pid` by less than `megabytes`."""
    status_file = Path(f"/proc/{pid}/status")

    def get_peak_megabytes() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", status_file.read_text())[0]) / 1024

    initial_peak = get_peak_megabytes()
    yield
    growth = get_peak_megabytes() - initial_peak
    assert os.environ.get("SANITIZE") or growth < megabytes, f"peak RSS grew by {growth:.0f} MB"
