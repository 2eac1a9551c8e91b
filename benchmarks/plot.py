"""`python -m benchmarks.plot RESULTS SVG`: a bar for each server's median, and a dot for each round."""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from html import escape
from pathlib import Path
from textwrap import shorten
from typing import Any

from benchmarks.servers import PdServe
from pdserve_api.errors import UserError
from pdserve_cli.bench.report import number
from pdserve_cli.outputs import SVG_START, make_room

_PANELS = {
    "single: tokens/s": ("single", "tokens_per_s"),
    "batch: tokens/s": ("batch", "tokens_per_s"),
    "mixed: p99 stall, ms": ("mixed", "stall_p99_ms"),
    "a long prompt alone: first token, ms": ("prefix", "cold_ttft_ms"),
}
_WIDTH, _NAME_WIDTH, _BAR_WIDTH, _ROW = 540, 290, 190, 20  # of a panel
_NAME_CHARACTERS = 44
_OURS, _THEIRS = "#0072b2", "#b0b0b0"

Panels = dict[str, dict[str, list[float]]]  # by title, each server's rounds


def _panel(title: str, rounds: dict[str, list[float]]) -> Iterator[str]:
    yield f'<text x="{_NAME_WIDTH}" y="{_ROW}" font-weight="bold">{escape(title)}</text>'
    scale = _BAR_WIDTH / max(max(values) for values in rounds.values())
    for row, (name, values) in enumerate(rounds.items(), 2):
        median, colour = statistics.median(values), _OURS if name.startswith(PdServe.NAME) else _THEIRS
        yield f'<g transform="translate({_NAME_WIDTH} {row * _ROW})">'
        yield f'<text x="-8" text-anchor="end">{escape(shorten(name, _NAME_CHARACTERS))}</text>'
        yield f'<rect y="-11" width="{median * scale:.1f}" height="14" fill="{colour}"/>'
        yield from (f'<circle cx="{value * scale:.1f}" cy="-4" r="2"/>' for value in values)
        yield f'<text x="{max(values) * scale + 8:.1f}">{number(median, 1)}</text></g>'


def _cpu_panels(runs: list[dict[str, Any]]) -> Panels:
    panels: Panels = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for title, (workload, figure) in _PANELS.items():
            if workload in run["workloads"]:
                panels[title][run["server"]].append(run["workloads"][workload][figure])
    return panels


def _gpu_panels(rows: dict[str, dict[str, dict[str, Any]]]) -> Panels:
    """A row's floor gets a bar too. A column that failed gets none."""
    panels: Panels = {}
    for row, columns in rows.items():
        if timed := {name: each for name, each in columns.items() if each["ms"]}:
            floor = next(iter(timed.values()))["floor_ms"]
            panels[f"{row}: ms"] = {name: [each["ms"]] for name, each in timed.items()} | {"floor": [floor]}
    return panels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what `make bench` or `make bench-gpu` wrote")
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    panels = _gpu_panels(results["rows"]) if "rows" in results else _cpu_panels(results["runs"])
    if not panels:
        parser.error(f"{arguments.results} has no speed workload")
    height = (max(map(len, panels.values())) + 2) * _ROW
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _WIDTH} {-(-len(panels) // 2) * height}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
    ]
    for place, panel in enumerate(panels.items()):
        parts += [f'<g transform="translate({place % 2 * _WIDTH} {place // 2 * height})">', *_panel(*panel)]
        parts += ["</g>"]
    try:
        make_room({arguments.svg: SVG_START + b"viewBox="})
    except UserError as error:
        parser.error(str(error))
    arguments.svg.write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
