"""Draws line charts side by side, as SVG. A plotting library would bring numpy into the base install."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 380, 320  # of a panel
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 360, 84, 270  # of the area within its axes
_COLOURS = ("#0072b2", "#d55e00")  # told apart with any colour vision
_MAX_MARKED_POINTS = 32


class Panel(NamedTuple):
    title: str
    x_label: str
    lines: Mapping[str, Sequence[tuple[float, float]]]  # one or two


def draw(title: str, panels: Sequence[Panel]) -> str:
    panels = [panel for panel in panels if any(panel.lines.values())]
    width = _WIDTH * max(len(panels), 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT}" '
        f'viewBox="0 0 {width} {_HEIGHT}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(width / 2, 22, title, style='font-size="15"'),
    ]
    for place, panel in enumerate(panels):
        parts += [f'<g transform="translate({place * _WIDTH})">', *_panel(panel), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(panel: Panel) -> Iterator[str]:
    xs, ys = zip(*(point for line in panel.lines.values() for point in line), strict=True)
    x_ticks, y_ticks = _ticks(max(xs), least_step=1), _ticks(max(ys))

    def place(x: float, y: float) -> tuple[float, float]:
        return _LEFT + (_RIGHT - _LEFT) * x / x_ticks[-1], _BOTTOM - (_BOTTOM - _TOP) * y / y_ticks[-1]

    middle = (_LEFT + _RIGHT) / 2
    yield _text(middle, _TOP - 30, panel.title, style='font-weight="bold"')
    yield _text(middle, _BOTTOM + 36, panel.x_label)
    for tick in x_ticks:
        yield _text(place(tick, 0)[0], _BOTTOM + 17, f"{tick:,g}")
    for tick in y_ticks:
        y = place(0, tick)[1]
        yield f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="{"#ddd" if tick else "black"}"/>'
        yield _text(_LEFT - 6, y + 4, f"{tick:,g}", anchor="end")
    for index, (name, line) in enumerate(panel.lines.items()):
        colour, points = _COLOURS[index], [place(x, y) for x, y in line]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        if len(points) <= _MAX_MARKED_POINTS:
            yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in points)
        if len(panel.lines) > 1:
            yield _text(middle - 35 + 70 * index, _TOP - 12, name, style=f'fill="{colour}"')


def _ticks(largest: float, least_step: float = 0) -> list[float]:
    """From zero to at least `largest`, in up to five round steps."""
    largest = largest or 1
    power = 10.0 ** math.floor(math.log10(largest / 5))
    step = max(
        least_step, next(power * factor for factor in (1, 2, 5, 10, 20) if 5 * power * factor >= largest)
    )
    return [step * index for index in range(math.ceil(largest / step) + 1)]


def _text(x: float, y: float, text: str, *, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(text)}</text>'
