"""Defines a profile: the times that one model's steps and handoffs took on one kind of card."""

import math
from pathlib import Path
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from pdserve_api.errors import UserError
from pdserve_api.files import read_text
from pdserve_api.spec import Topology

TOPOLOGIES: tuple[Topology, ...] = get_args(Topology)  # the simplest first

SHIPPED = Path(__file__).with_name("profiles")
SCREENSHOT = (1280, 720)
FILE_START = b'{\n  "profile": 1'

_MAX_BYTES = 2**20
_WEIGHTS_TOLERANCE = 0.01

Seconds = Annotated[float, Meta(ge=1e-6, le=3600)]
Count = Annotated[int, Meta(ge=1, le=2**31)]


class _Record(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class ModelShape(_Record, frozen=True):
    """What a step's time depends on, apart from the card. Random weights stand for real ones."""

    architecture: str
    precision: str
    weight_bytes: int
    prefill_ranks: dict[str, int]  # the axes above 1
    decode_ranks: dict[str, int]

    def matches(self, other: "ModelShape") -> bool:
        is_close = math.isclose(self.weight_bytes, other.weight_bytes, rel_tol=_WEIGHTS_TOLERANCE)
        return is_close and self == msgspec.structs.replace(other, weight_bytes=self.weight_bytes)

    def __str__(self) -> str:
        splits = [
            f", {role} with {' '.join(f'{axis} {size}' for axis, size in axes.items())}"
            for role, axes in (("prefill", self.prefill_ranks), ("decode", self.decode_ranks))
            if axes
        ]
        return (
            f"{self.architecture} of {self.weight_bytes / 1e9:,.3g} GB in {self.precision}{''.join(splits)}"
        )


class PromptTime(_Record, frozen=True):
    """The time to the first token of a prompt on an idle deployment."""

    tokens: Count
    seconds: Seconds
    transfer_seconds: Annotated[float, Meta(ge=0, le=3600)] = 0.0  # a part of `seconds`


class BurstTime(_Record, frozen=True):
    """The time to the last first token, when several of a topology's longest prompts come at once."""

    prompts: Annotated[int, Meta(ge=2, le=2**31)]
    seconds: Seconds


class StepTime(_Record, frozen=True):
    """The time of a colocated worker's step."""

    streams: Count
    context: Count  # the tokens of all streams together
    seconds: Seconds
    chunk: Annotated[int, Meta(ge=0, le=2**31)] = 0  # prompt tokens beside them


class Profile(_Record, frozen=True):
    """Holds measurements only. `costs.py` derives a step's cost from them."""

    profile: Literal[1]  # the format's version
    card: str
    gpu_bytes: Annotated[int, Meta(ge=0, le=2**42)]  # 0 on a CPU
    model: ModelShape
    round_trip: Seconds  # of an empty request to the router
    chunk_tokens: Count  # a longer prompt took several steps
    prompts: dict[Topology, Annotated[list[PromptTime], Meta(min_length=2)]]
    decode: Annotated[list[StepTime], Meta(min_length=2)]  # with short contexts
    long_decode: StepTime
    mixed: Annotated[list[StepTime], Meta(min_length=1)]
    bursts: dict[Topology, BurstTime] = {}  # of a GPU
    screenshot: PromptTime | None = None  # colocated, of a chat with one; if the model reads images

    def __post_init__(self) -> None:
        if "colocated" not in self.prompts:
            raise ValueError("`prompts` lacks `colocated`")
        lists = [[each.tokens for each in times] for times in self.prompts.values()]
        lists += [[each.streams for each in times] for times in (self.decode, self.mixed)]
        if any(sizes != sorted(set(sizes)) for sizes in lists):
            raise ValueError("each list must be in the order of rising tokens or streams")

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n"


def read_profile(path: Path) -> Profile:
    try:
        return msgspec.json.decode(read_text(path, _MAX_BYTES), type=Profile)
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is not a profile as `pdserve profile` writes it: {error}") from None


def shipped_profiles() -> list[Profile]:
    return [read_profile(path) for path in sorted(SHIPPED.glob("*.json"))]
