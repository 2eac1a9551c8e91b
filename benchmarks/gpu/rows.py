"""The benchmark's rows, and what measuring one gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from pdserve_api import UserError

SERVED_MODEL = "llama-8b"
DRAFTED = "+draft"  # ends the name of a model that runs its built-in draft
DRAFT_BLOCK = 5  # of the served model's


@dataclass(frozen=True)
class ServedRow:
    """Requests to a server of `SERVED_MODEL`. With one output token, the time is that to the first token."""

    streams: int
    prompt: int
    output: int
    sampling: dict[str, float] = field(default_factory=dict)  # greedy if empty
    repeats: int = 1  # of a first token, after one that warms up
    constrained: int = 0  # streams that have one of the schemas
    asks_for_ids: bool = False  # or else each token must be a space and a word, by which they are counted


@dataclass(frozen=True)
class StepRow:
    """Engine steps after `context` tokens: the prefill of `prompt` more, or else one decode step."""

    streams: int
    context: int
    prompt: int = 0
    sampling: dict[str, float] = field(default_factory=dict)
    skips: bool = False  # as a worker does: the rows that the last layers need not compute
    overlaps: bool = False  # as a worker does: it launches a step before it collects the one before


@dataclass(frozen=True)
class Result:
    """A time and its floor, or else an error."""

    ms: float | None = None
    floor_ms: float | None = None
    tokens_per_s: float | None = None  # of a served decode row, from its first request to its last token
    error: str | None = None
    idle: float | None = None  # the GPU's share of that row's time while all its streams run


_SAMPLED = {"temperature": 0.7, "top_p": 0.9}
_SERVED = {
    "decode-1": ServedRow(1, 1024, 256),
    "decode-32": ServedRow(32, 1024, 384),
    "decode-256": ServedRow(256, 256, 768),
    "decode-256-sampled": ServedRow(256, 256, 768, _SAMPLED),
    "decode-256-penalty": ServedRow(256, 256, 768, _SAMPLED | {"repetition_penalty": 1.05}),
    "decode-256-schemas-32": ServedRow(256, 256, 768, _SAMPLED, constrained=32),
    "decode-256-schemas-all": ServedRow(256, 256, 768, _SAMPLED, constrained=256),
    "decode-long": ServedRow(8, 16384, 512),
    "prefill-128": ServedRow(1, 128, 1, repeats=15),
    "prefill-1k": ServedRow(1, 1024, 1, repeats=9),
    "prefill-8k": ServedRow(1, 8192, 1, repeats=3),
    "prefill-32k": ServedRow(1, 32768, 1, repeats=2),
    "throughput": ServedRow(512, 1000, 1000),
}
_STEPS = {
    "decode-1": StepRow(1, 512),
    "decode-1-overlapped": StepRow(1, 512, overlaps=True),
    "decode-64": StepRow(64, 512),
    "prefill-4k": StepRow(1, 0, 4096),
    "prefill-4k-skipping": StepRow(1, 0, 4096, skips=True),
    "prefill-at-32k": StepRow(1, 32768 - 4096, 4096),
    "decode-at-32k": StepRow(1, 32768),
}
_DECODING = {name: _STEPS[name] for name in ("decode-1", "decode-64")}
FAMILIES = {
    "v41": _STEPS | {"decode-at-128k": StepRow(1, 131072)},
    "v41" + DRAFTED: _DECODING,
    "v41-deep": {"prefill-8k": StepRow(1, 0, 8192), "prefill-8k-skipping": StepRow(1, 0, 8192, skips=True)},
    "v4": _STEPS,
    "glm": _STEPS,
    "glm" + DRAFTED: _DECODING,
    **dict.fromkeys(("k3", "gpt-oss-20b", "qwen3.5-35b"), _STEPS),
}
NAMES = [*_SERVED, *(f"{family}/{name}" for family, rows in FAMILIES.items() for name in rows)]
_ON_REQUEST = {  # a glob takes these only if it matches no others
    "throughput",  # 80 GB hold its streams only with an FP8 cache
    "v41/decode-at-128k",  # its model's other rows would get wider page tables
    *(name for name, row in _SERVED.items() if row.constrained),  # they need a real tokenizer
}

_TINY_DIVISOR = 64
_TINY_STREAMS = 4
_TINY_CONTEXT = 1024


def select(patterns: Sequence[str]) -> list[str]:
    """Returns the names that match any of these names or globs, in the table's order."""
    chosen = set[str]()
    for pattern in patterns:
        if not (matching := {name for name in NAMES if fnmatchcase(name, pattern)}):
            raise UserError(f"no row matches {pattern!r}; the rows are {', '.join(NAMES)}")
        chosen |= matching - _ON_REQUEST or matching
    return [name for name in NAMES if name in chosen]


def served_rows(names: Sequence[str], *, tiny: bool) -> dict[str, ServedRow]:
    rows = {name: _SERVED[name] for name in names if name in _SERVED}
    if not tiny:
        return rows
    return {
        name: replace(
            row,
            streams=min(row.streams, _TINY_STREAMS),
            prompt=row.prompt // _TINY_DIVISOR,
            constrained=-(-row.constrained * _TINY_STREAMS // row.streams),
        )
        for name, row in rows.items()
    }


def step_rows(names: Sequence[str], family: str, *, tiny: bool) -> dict[str, StepRow]:
    rows = {f"{family}/{name}": row for name, row in FAMILIES[family].items() if f"{family}/{name}" in names}
    if not tiny:
        return rows
    return {
        name: replace(
            row,
            streams=min(row.streams, _TINY_STREAMS),
            context=min(row.context // _TINY_DIVISOR, _TINY_CONTEXT),
            prompt=row.prompt // _TINY_DIVISOR,
        )
        for name, row in rows.items()
    }


def as_steps(row: ServedRow) -> StepRow:
    """Returns what an engine does for a served row: its prefill, or a step from the middle of its output."""
    if row.output == 1:
        return StepRow(1, 0, row.prompt, skips=True)
    return StepRow(row.streams, row.prompt + row.output // 2, sampling=row.sampling, skips=True)
