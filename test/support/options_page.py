"""Rewrites the tables of docs/options.md from the view mongo_cdc.options, for "make docs"."""

from itertools import groupby
from typing import Iterator

from . import ROOT, Installation, PostgreSQL, Session, Workspace

PAGE = ROOT / "docs/options.md"
MARKER = '<!-- "make docs" writes the rest of this page from src/base/option_definitions.h. -->\n'
HEADINGS = {"changes": "changes()", "flink": "Flink options that have no effect"}


def render_tables(pg: Session) -> Iterator[str]:
    options = pg.execute_sql(
        'SELECT scope, name, type, "default", accepted_by, meaning FROM mongo_cdc.options'
    )
    for scope, rows in groupby(options, key=lambda row: str(row[0])):
        yield f"\n## {HEADINGS.get(scope, scope.capitalize())}\n"
        if scope == "flink":
            yield "| Option | Reason |\n|---|---|"
            yield from (f"| `{row[1]}` | {row[-1]} |" for row in rows)
            continue
        yield "| Option | Values | Default | Meaning | Accepted by |\n|---|---|---|---|---|"
        for _, name, values, default, contexts, meaning in rows:
            cells = [f"`{name}`", values, f"`{default}`" if default else "", meaning, contexts]
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def render_page(pg: Session) -> str:
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n".join(render_tables(pg)) + "\n"


if __name__ == "__main__":
    with Workspace() as workspace, PostgreSQL(Installation(workspace)).connect() as session:
        session.execute_sql("CREATE EXTENSION mongo_cdc_fdw")
        PAGE.write_text(render_page(session))
