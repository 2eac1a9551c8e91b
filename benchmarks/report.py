"""Prints the medians over rounds as Markdown tables."""

import statistics
from collections.abc import Sequence
from typing import Any

from pdserve_cli.bench.report import number

# Server, then the place of a figure in a run, to its value in each round.
Samples = dict[str, dict[tuple[str, ...], list[float]]]

_SPEED = {
    "single tokens/s": ("workloads", "single", "tokens_per_s"),
    "batch tokens/s": ("workloads", "batch", "tokens_per_s"),
    "mixed p99 stall, ms": ("workloads", "mixed", "stall_p99_ms"),
    "mixed long prompt's first token, ms": ("workloads", "mixed", "long_ttft_ms"),
    "prefix cold, ms": ("workloads", "prefix", "cold_ttft_ms"),
    "prefix warm, ms": ("workloads", "prefix", "warm_ttft_ms"),
}
_PROCESS = {
    "warm start, s": ("process", "start_s"),
    "idle CPU, % of a core": ("process", "idle_cpu_percent"),
}
_MEMORY = {
    "weights": "weights_mib",
    "cache": "cache_mib",
    "loaded": "loaded_mib",
    "after the workloads": "used_mib",
    "peak": "peak_mib",
    "loaded / weights": "loaded_per_weights",
    "peak / (weights + cache)": "peak_per_weights_and_cache",
}


def print_tables(runs: Sequence[dict[str, Any]], baselines: Sequence[str]) -> None:
    samples: Samples = {}
    for run in runs:
        figures = {key: value for key, value in run.items() if isinstance(value, dict)}
        for place, value in _flatten(figures).items():
            samples.setdefault(run["server"], {}).setdefault(place, []).append(value)
    medians = {
        server: {place: statistics.median(values) for place, values in places.items()}
        for server, places in samples.items()
    }
    _print_table("Speed", _SPEED, medians)
    for baseline in filter(medians.__contains__, baselines):
        base = medians[baseline]
        ratios = {
            server: {place: value / base[place] for place, value in places.items() if base.get(place)}
            for server, places in medians.items()
            if server != baseline
        }
        _print_table(f"Ratio to {baseline}", _SPEED, ratios, digits=3)
    acceptance = {name: ("workloads", name, "acceptance_length") for name in runs[0]["workloads"]}
    _print_table("Acceptance length", acceptance, medians)
    _print_table("Process", _PROCESS, medians)
    workers: dict[str, dict[tuple[str, ...], float]] = {}
    for server, places in medians.items():
        for place, value in places.items():
            if place[0] == "memory":
                workers.setdefault(f"{server}, {place[1]}", {})[place[2:]] = value
    _print_table("Memory beyond imports, MiB", {title: (key,) for title, key in _MEMORY.items()}, workers)


def _flatten(figures: dict[str, Any], prefix: tuple[str, ...] = ()) -> dict[tuple[str, ...], float]:
    flat: dict[tuple[str, ...], float] = {}
    for key, value in figures.items():
        flat |= _flatten(value, (*prefix, key)) if isinstance(value, dict) else {(*prefix, key): value}
    return flat


def _print_table(
    title: str,
    columns: dict[str, Any],
    rows: dict[str, dict[tuple[str, ...], float]],
    digits: int = 2,
) -> None:
    """Leaves out the rows and columns that were not measured."""
    columns = {name: place for name, place in columns.items() if any(place in row for row in rows.values())}
    lines = [[title, *columns]]
    for name, row in rows.items():
        cells = [number(row[place], digits) if place in row else "" for place in columns.values()]
        lines += [[name, *cells]] if any(cells) else []
    if len(lines) == 1:
        return
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print()
    for line in lines:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)), "|")
