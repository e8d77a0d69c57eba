"""Reads a page with the benchmark's table, and prints its speeds as SVG, for "make chart"."""

import math
import re
import sys
from html import escape
from typing import Iterator

LEFT, WIDTH, TOP, ROW = 290, 520, 44, 38
TICKS = [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100]
COLORS = {"mongo_cdc_fdw": "#1f6fb2", "mongo_fdw": "#d98a1f"}


def read_rows(page: str) -> Iterator[dict[str, str]]:
    table = re.search(r"^\| *Work *\| *Product.*?(?=^[^|]|\Z)", page, re.MULTILINE | re.DOTALL)
    if not table:
        sys.exit('The page has no table from "make bench".')
    headings, _, *lines = (
        [cell.strip() for cell in line.split("|")] for line in table[0].splitlines()
    )
    rows = (dict(zip(headings, line)) for line in lines)
    return (row for row in rows if not row["Product"].endswith("MB"))


def get_relative_speed(figure: str, baseline: str) -> float:
    """Returns the speed relative to `baseline`; higher is better for a latency too."""
    value, baseline_value = (float(re.sub(r"[^\d.]", "", text)) for text in (figure, baseline))
    return value / baseline_value if figure.endswith("/s") else baseline_value / value


def get_x(ratio: float) -> float:
    fraction = math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + WIDTH * min(max(fraction, 0), 1), 1)


def draw_text(
    left: float, top: float, label: str, anchor: str = "start", fill: str = "#222"
) -> str:
    return f'<text x="{left}" y="{top}" text-anchor="{anchor}" fill="{fill}">{escape(label)}</text>'


def draw_chart(rows: list[dict[str, str]]) -> Iterator[str]:
    bottom = TOP + ROW * len(rows)
    size = f'width="{LEFT + WIDTH + 60}" height="{bottom + 46}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield f'<rect {size} fill="white"/>'
    for number, (name, color) in enumerate(COLORS.items()):
        if number == 0 or name in rows[0]:
            yield draw_text(LEFT + 140 * number, 24, f"■ {name}", fill=color)
    for tick in TICKS:
        stroke = "#222" if tick == 1 else "#e2e2e2"
        yield f'<path d="M{get_x(tick)} {TOP}V{bottom}" stroke="{stroke}"/>'
        yield draw_text(get_x(tick), bottom + 16, f"{tick}×", "middle")
    yield draw_text(
        get_x(1),
        bottom + 36,
        "Speed relative to each row's baseline (log scale)",
        "middle",
    )
    for number, row in enumerate(rows):
        top = TOP + ROW * number
        yield draw_text(LEFT - 12, top + 16, row["Work"], "end")
        yield draw_text(LEFT - 12, top + 30, f"against {row['Baseline is']}", "end", "#777")
        results = filter(None, [row["Product"], row.get("mongo_fdw")])
        for middle, figure, color in zip((top + 12, top + 26), results, COLORS.values()):
            ratio = get_relative_speed(figure, row["Baseline"])
            path = f"M{get_x(1)} {middle}H{get_x(ratio)}"
            yield f'<path d="{path}" stroke="{color}" stroke-width="11"/>'
            yield draw_text(
                max(get_x(ratio), get_x(1)) + 6,
                middle + 4,
                f"{ratio:.2f}×",
                fill=color,
            )
    yield "</svg>"


if __name__ == "__main__":
    print("\n".join(draw_chart(list(read_rows(sys.stdin.read())))))
