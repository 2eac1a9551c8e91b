"""Reads the traffic and the targets from `plan`'s options."""

import math
import re
from typing import NamedTuple

from pdserve_api.errors import UserError
from pdserve_api.image_files import MAX_ASPECT, MAX_IMAGES, MAX_PIXELS
from pdserve_api.image_processors import Size
from pdserve_tools.plan.profile import SCREENSHOT
from pdserve_tools.plan.traffic import Lengths, Targets, Traffic

_LENGTHS = re.compile(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?", re.ASCII)
_SIZE = re.compile(r"(\d{1,9})\s*[x\u00d7]\s*(\d{1,9})", re.ASCII | re.IGNORECASE)
_LIMITS = {
    "--rate": (0.001, 100_000),
    "--gpus": (1, 16_384),
    "--ttft": (0.001, 600),
    "--itl": (0.0001, 10),
    "--pause": (0.0001, 600),
    "--handoff": (0.001, 10_000),
    "--images": (0, MAX_IMAGES),
}


class Question(NamedTuple):
    """It has either a rate or a number of GPUs."""

    traffic: Traffic
    targets: Targets
    rate: float | None = None
    gpus: int | None = None
    handoff: float | None = None  # in GB/s
    images: int = 0  # in each request, beside the tokens of `traffic`
    image_size: Size = SCREENSHOT


def read_question(
    rate: float | None,
    gpus: int | None,
    prompt: str | None,
    output: str | None,
    shared_prefix: int | None,
    ttft: float | None,
    itl: float | None,
    pause: float | None,
    handoff: float | None,
    images: int | None,
    image_size: str | None,
) -> Question | None:
    """Returns None if no option asks about a fleet."""
    numbers = dict(zip(_LIMITS, (rate, gpus, ttft, itl, pause, handoff, images), strict=True))
    if all(each is None for each in (*numbers.values(), prompt, output, shared_prefix, image_size)):
        return None
    if (rate is None) == (gpus is None):
        raise UserError("to plan a fleet, give either --rate or --gpus")
    if prompt is None or output is None or ttft is None or itl is None:
        raise UserError("to plan a fleet, give all of --prompt-tokens, --output-tokens, --ttft and --itl")
    for name, value in numbers.items():
        least, most = _LIMITS[name]
        if value is not None and not least <= value <= most:
            unit = " seconds" if name in ("--ttft", "--itl", "--pause") else ""
            raise UserError(f"{name} takes {least:g} to {most:,}{unit}; it is {value:g}")
    traffic = Traffic(
        _lengths("--prompt-tokens", prompt), _lengths("--output-tokens", output), shared_prefix or 0
    )
    if not 0 <= traffic.shared_prefix < traffic.prompt.least:
        raise UserError(
            f"--shared-prefix is a part of every prompt, so it takes 0 to {traffic.prompt.least - 1:,} tokens"
        )
    if image_size is not None and images is None:
        raise UserError("--image-size needs --images, the number in each request")
    size = SCREENSHOT if image_size is None else _size(image_size)
    return Question(traffic, Targets(ttft, itl, pause or math.inf), rate, gpus, handoff, images or 0, size)


def _size(text: str) -> Size:
    found = _SIZE.fullmatch(text.strip())
    size = (int(found[1]), int(found[2])) if found else (0, 0)
    if not 0 < math.prod(size) <= MAX_PIXELS or max(size) > MAX_ASPECT * min(size):
        raise UserError(
            f"--image-size takes a width and a height such as 1280x720, with at most {MAX_PIXELS:,} pixels "
            f"and neither over {MAX_ASPECT} times the other; it is {text!r}"
        )
    return size


def _lengths(option: str, text: str) -> Lengths:
    found = _LENGTHS.fullmatch(text.strip())
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise UserError(
            f"{option} takes a number above 0, or a rising range such as 500-3500; it is {text!r}"
        )
    return Lengths(int(found[1]), int(found[2] or found[1]))
