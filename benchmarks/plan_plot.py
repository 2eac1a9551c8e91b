"""Draws the requests that each GPU serves within the targets, by topology. All of it is simulated."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from html import escape
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.rows import SERVED_MODEL
from benchmarks.gpu.shapes import real_config
from benchmarks.plan_check import write_manifest
from pdserve_api import UserError
from pdserve_api.spec import Topology
from pdserve_cli.outputs import SVG_START, make_room
from pdserve_cli.plan.hardware import known_gpu, profiled_gpu
from pdserve_cli.plan.question import Question
from pdserve_cli.plan.recommendation import Option, best_fleet
from pdserve_cli.plan.setups import choose_profile
from pdserve_cli.plan.sizes import Plan, plan_deployment
from pdserve_tools.plan.profile import Profile, read_profile
from pdserve_tools.plan.traffic import Lengths, Targets, Traffic
from pdserve_tools.plan.trial import ATTAINMENT

GPUS = (2, 8, 64)
PANELS = {
    "Chat": Question(Traffic(Lengths(500, 1500), Lengths(100, 500)), Targets(0.5, 0.03)),
    "Long prompts": Question(Traffic(Lengths(4000, 12_000), Lengths(100, 500)), Targets(2, 0.015)),
    "Smooth streams": Question(Traffic(Lengths(1000, 3000), Lengths(100, 500)), Targets(1, 0.015, 0.03)),
}

_FAST_HANDOFF = 40  # GB/s, which is 80% of a 400 Gb/s link
_WIDTH, _HEIGHT, _TOP, _BOTTOM = 360, 370, 150, 340  # of a panel, and of its bars' area


class Series(NamedTuple):
    label: str
    topology: Topology
    colour: str
    handoff: float | None = None


_SERIES = [
    Series("colocated", "colocated", "#0072b2"),
    Series("split, handoff as measured", "split", "#d55e00"),
    Series(f"split, assuming {_FAST_HANDOFF} GB/s", "split", "#e69f00", _FAST_HANDOFF),
    Series("paired", "paired", "#009e73"),
]

Rates = dict[tuple[str, int, Series], float]  # for each GPU


def _rate_per_gpu(plan: Plan, profile: Profile, panel: str, gpus: int, series: Series) -> float:
    question = PANELS[panel]._replace(gpus=gpus, handoff=series.handoff)
    found = best_fleet(plan, profile, series.topology, question)
    return found.delivery.rate / gpus if isinstance(found, Option) else 0


def _text(x: float, y: float, text: str, style: str = 'text-anchor="middle"') -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'


def _panel(name: str, shown: list[Series], rates: Rates) -> Iterator[str]:
    (prompt, output, *_), (ttft, itl, pause) = PANELS[name][:2]
    targets = f"first token {ttft:g} s, {itl * 1000:g} ms a token"
    yield _text(_WIDTH / 2, 92, name, 'text-anchor="middle" font-weight="bold"')
    yield _text(_WIDTH / 2, 109, f"prompts {prompt}, replies {output}")
    yield _text(_WIDTH / 2, 125, targets + f", pauses {pause * 1000:g} ms" * (pause < 1))
    scale = (_BOTTOM - _TOP) / (max(rate for key, rate in rates.items() if key[0] == name) or 1)
    group = (_WIDTH - 30) / len(GPUS)
    bar = (group - 14) / len(shown)
    for column, gpus in enumerate(GPUS):
        left = 22 + column * group
        yield _text(left + bar * len(shown) / 2, _BOTTOM + 18, f"{gpus} GPUs")
        for index, series in enumerate(shown):
            x, height = left + index * bar, (rate := rates[name, gpus, series]) * scale
            box = f'x="{x:.1f}" y="{_BOTTOM - height:.1f}" width="{bar - 2:.1f}" height="{height:.1f}"'
            yield f'<rect {box} fill="{series.colour}"/>'
            yield _text(
                x + bar / 2 - 1, _BOTTOM - height - 4, f"{rate:.1f}", 'text-anchor="middle" font-size="10"'
            )
    yield f'<path d="M15 {_BOTTOM}H{_WIDTH - 15}" stroke="black"/>'


def draw(card: str, shown: list[Series], rates: Rates) -> str:
    width = _WIDTH * len(PANELS)
    title = f"Simulated: requests a second for each GPU, with {ATTAINMENT:.0%} of them within the targets"
    parts = [
        f'{SVG_START.decode()}viewBox="0 0 {width} {_HEIGHT}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(width / 2, 22, title, 'text-anchor="middle" font-size="15"'),
        _text(width / 2, 40, f"Llama-3.1-8B's shapes, from step times measured on one {card}"),
    ]
    for index, series in enumerate(shown):
        x = width / 2 + 210 * (index - len(shown) / 2) + 20
        parts += [f'<rect x="{x}" y="53" width="12" height="12" fill="{series.colour}"/>']
        parts += [_text(x + 18, 63, series.label, "")]
    for index, name in enumerate(PANELS):
        parts += [f'<g transform="translate({index * _WIDTH})">', *_panel(name, shown, rates), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.plan_plot", description=__doc__)
    parser.add_argument("svg", type=Path)
    parser.add_argument("--profile", type=Path, help="by default, the one that is shipped for the H200")
    options = parser.parse_args()
    given = read_profile(options.profile) if options.profile else None
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "config.json").write_text(json.dumps(real_config(SERVED_MODEL)))
        gpu = profiled_gpu(given) if given else known_gpu("H200", None)
        plan = plan_deployment(write_manifest(name, Path(name)), [], None, gpu)
    profile = choose_profile(plan, given)
    shown = [each for each in _SERIES if each.handoff or each.topology in profile.prompts]
    cells = [(panel, gpus, series) for panel in PANELS for gpus in GPUS for series in shown]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        searches = {cell: pool.submit(_rate_per_gpu, plan, profile, *cell) for cell in cells}
        for (panel, gpus, series), search in searches.items():
            print(f"{panel}, {gpus} GPUs, {series.label}: {search.result():.2f}", flush=True)
    rates = {cell: search.result() for cell, search in searches.items()}
    make_room({options.svg: SVG_START + b"viewBox="})
    options.svg.write_text(draw(profile.card, shown, rates))


if __name__ == "__main__":
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
