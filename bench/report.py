"""Benchmark cases, their thresholds, and the table of results."""

from dataclasses import dataclass
from typing import Callable

from .environment import Environment, Results

HEADINGS = "Work,Product,Baseline,Baseline is,Ratio,Threshold,Goal,Reaches,mongo_fdw".split(",")


@dataclass
class Case:
    measure: Callable[[Environment], Results]
    work: str
    baseline: str
    threshold: float | None
    goal: float | None
    unit: str

    @property
    def name(self) -> str:
        return self.measure.__name__

    def format_value(self, value: float | None) -> str:
        if value is None:
            return ""
        return f"{value / 1000:,.1f}k/s" if self.unit == "/s" else f"{value:,.2f} {self.unit}"

    def format_limit(self, value: float | None) -> str:
        if value is None:
            return ""
        return {"/s": f"≥ {value}×", "MB": f"≤ {value} MB"}.get(self.unit, f"≤ {value}×")

    def meets_limit(self, results: Results, limit: float) -> bool:
        """`limit` is a minimum ratio for a rate, a maximum ratio for latency, or a size in MB."""
        value = results.product if self.unit == "MB" else results.product / results.baseline
        return value >= limit if self.unit == "/s" else value <= limit

    def get_verdict(self, results: Results) -> str:
        if self.threshold is None or self.goal is None:
            return ""
        if self.meets_limit(results, self.goal):
            return "goal"
        return "threshold" if self.meets_limit(results, self.threshold) else "MISS"

    def format_row(self, results: Results) -> list[str]:
        limits = [self.format_limit(self.threshold), self.format_limit(self.goal)]
        measured = [
            self.format_value(results.product),
            self.format_value(results.baseline),
            self.baseline,
        ]
        ratio = f"{results.product / results.baseline:.2f}×"
        peer = self.format_value(results.mongo_fdw)
        return [self.work, *measured, ratio, *limits, self.get_verdict(results), peer]


CASES: list[Case] = []


def case(
    work: str,
    baseline: str,
    threshold: float | None = None,
    goal: float | None = None,
    unit: str = "/s",
) -> Callable[[Callable[[Environment], Results]], None]:
    return lambda measure: CASES.append(Case(measure, work, baseline, threshold, goal, unit))


def format_table(headings: list[str], rows: list[list[str]]) -> str:
    """Returns Markdown with aligned columns. The last column is omitted if it is empty."""
    headings = headings if any(row[-1] for row in rows) else headings[:-1]
    widths = [max(map(len, column)) for column in zip(headings, *rows)]
    lines = [headings, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
