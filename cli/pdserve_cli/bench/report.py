"""Prints a run's results as a table, and saves them as JSON and a plot."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pdserve_cli.bench.plot import Panel, draw
from pdserve_cli.bench.session import Session
from pdserve_cli.outputs import SVG_START, make_room

_MAX_ERRORS_SHOWN = 5
_MAX_TABLE_WIDTH = 500  # a figure is never cut short to fit a terminal


@dataclass
class Report:
    """A run's results, as figures, table rows and charts."""

    figures: dict[str, Any] = field(default_factory=dict)
    rows: list[list[str]] = field(default_factory=list)  # the first holds the headings
    panels: list[Panel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    complete: bool = True


def number(value: float, digits: int = 2) -> str:
    return f"{value:,.{0 if value >= 100 or isinstance(value, int) else 1 if value >= 10 else digits}f}"


def result_files(folder: Path) -> dict[Path, bytes]:
    """Returns the files that `publish` writes, with how each starts."""
    return {folder / "results.json": b'{\n "url": ', folder / "plot.svg": SVG_START + b"width="}


def publish(report: Report, session: Session, folder: Path) -> None:
    notes = [f"{count} failed: {error}" for error, count in session.errors.most_common(_MAX_ERRORS_SHOWN)]
    notes += report.notes
    if session.tokens_are_chunks:
        notes.append("The server sent no usage, so each chunk was counted as one token.")
    settings = {"url": session.endpoint.url, "seed": session.seed, "body": session.body}
    record = settings | report.figures | {"complete": report.complete, "notes": notes}
    make_room(result_files(folder))
    (folder / "results.json").write_text(json.dumps(record | {"failures": session.errors}, indent=1) + "\n")
    model = "".join(filter(str.isprintable, str(session.body["model"])))
    title = f"{model} at {session.endpoint.url}"
    (folder / "plot.svg").write_text(draw(title, report.panels), encoding="utf-8")

    headings, *rows = report.rows
    table = Table(headings[0], box=box.SIMPLE_HEAD)
    for heading in headings[1:]:
        table.add_column(Text(heading), justify="right")
    for row in rows:
        table.add_row(*map(Text, row))
    print(title)
    Console(width=_MAX_TABLE_WIDTH).print(table)
    print(*notes, f"Saved results.json and plot.svg in {folder}", sep="\n")
