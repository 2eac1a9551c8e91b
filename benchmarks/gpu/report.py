"""Prints results as they come, keeps them in a JSON file, and makes the final table."""

import json
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.gpu.floors import Card
from benchmarks.gpu.rows import NAMES, Result
from benchmarks.gpu.steps import Kernel
from pdserve_cli.outputs import make_room

OWN = "pdserve"

_SHOWN_KERNELS = 8
_NAME_WIDTH = 60
_ERROR_WIDTH = 240


class Report:
    def __init__(self, path: Path | None, variants: list[str], peers: list[str]) -> None:
        self.card: Card | None = None
        self.results: dict[str, dict[str, Result]] = {}  # by row, then column
        self._profiles: dict[str, list[Kernel]] = {}
        self._path = path
        self._variants = variants
        self._peers = peers
        self._started = time.monotonic()
        if path:
            make_room({path: b'{\n "card": '})
        self._save()  # a path that cannot be written fails before anything is measured

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._started:3.0f} s] {text}", flush=True)

    def add(self, row: str, column: str, result: Result) -> None:
        self.results.setdefault(row, {})[column] = result
        parts = [result.error or f"{result.ms:.2f} ms, floor {result.floor_ms:.2f}"]
        parts += [f"{result.tokens_per_s:.0f} tokens/s in all"] if result.tokens_per_s else []
        parts += [] if result.idle is None else [f"the GPU idle for {result.idle:.1%}"]
        self.say(f"{row}, {column}: {', '.join(parts)}")
        self._save()

    def add_profile(self, row: str, kernels: list[Kernel]) -> None:
        self._profiles[row] = kernels
        total = sum(kernel.ms for kernel in kernels)
        lines = [
            f"{kernel.ms:15.2f} ms {kernel.ms / total:4.0%} {kernel.calls:5} x {kernel.name[:_NAME_WIDTH]}"
            for kernel in kernels[:_SHOWN_KERNELS]
        ]
        self.say("\n".join([f"{row}: {total:.2f} ms in kernels", *lines]))
        self._save()

    def table(self) -> str:
        """Returns Markdown: the errors, the card, and then the table."""
        columns = [OWN, *self._variants, *self._peers]
        lines = [["row", "floor", *columns, *([f"{OWN} / best setting"] if self._variants else [])]]
        errors: dict[str, list[str]] = {}
        for row in sorted(self.results, key=NAMES.index):
            results = self.results[row]
            floors = [
                results[each].floor_ms for each in columns if each in results and results[each].floor_ms
            ]
            cells = [_cell(results.get(column)) for column in columns]
            ratio = [self._against_best(results)] if self._variants else []
            lines.append([row, f"{floors[0]:.2f}" if floors else "", *cells, *ratio])
            for column, result in results.items():
                if result.error:
                    errors.setdefault(_brief(result.error), []).append(f"{row} ({column})")
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        table = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
        failures = [f"Failed: {', '.join(places)}: {error}" for error, places in errors.items()]
        return "\n".join([*failures, "", *self._heading(), "", *table])

    @property
    def has_errors(self) -> bool:
        return any(result.error for results in self.results.values() for result in results.values())

    def _heading(self) -> list[str]:
        if (card := self.card) is None:
            return []
        ceilings = f"{card.bytes_per_s / 1e12:.3g} TB/s, {card.flops / 1e12:.4g} TFLOP/s"
        return [f"{card.name}: {ceilings}. Each cell is ms (floor / time)."]

    def _against_best(self, results: dict[str, Result]) -> str:
        times = {name: each.ms for name, each in results.items() if each.ms and name not in self._peers}
        return f"{times[OWN] / min(times.values()):.2f}" if OWN in times and len(times) > 1 else ""

    def _save(self) -> None:
        if self._path:
            content = {
                "card": self.card._asdict() if self.card else None,
                "rows": {
                    row: {column: asdict(result) for column, result in results.items()}
                    for row, results in self.results.items()
                },
                "profiles": {
                    row: [each._asdict() for each in found] for row, found in self._profiles.items()
                },
            }
            self._path.write_text(json.dumps(content, indent=1))


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    return (
        f"{result.ms:.2f} ({result.floor_ms / result.ms:.2f})" if result.ms and result.floor_ms else "failed"
    )


def _brief(error: str) -> str:
    """Keeps both ends: an exception starts with its cause, and a server's log ends with it."""
    text, half = " ".join(error.split()), _ERROR_WIDTH // 2
    return text if len(text) <= _ERROR_WIDTH else f"{text[:half]} ... {text[-half:]}"
