"""Cases for the ops that turn logits into tokens. Tokens must be the reference's very own."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pdserve_kernels.interface import Ops, SamplingRows
from pdserve_tools.selftest.cases.case import Call, Case, Draw

Choices = Mapping[str, tuple[float, ...]]

_NEUTRAL: Choices = {"temperature": (1,), "top_k": (0,), "top_p": (1,), "min_p": (0,)}
_EXTREMES: Choices = {
    "temperature": (0, 1e-40, 0.3, 0.7, 1, 1, 2, 2),
    "top_k": (0, 0, 0, 1, 5, 40, 4096, 4500, 2**31 - 1),
    "top_p": (1, 1, 0.913, 0.913, 0.317, 1e-9, 0),
    "min_p": (0, 0, 0, 0, 0.05, 1),
}


def sample(
    label: str, rows: int, columns: int, choices: Choices, *, reduced: bool = False, awkward: bool = False
) -> Case:
    """Each row takes each of its settings from `choices`, at random."""

    def prepare(ops: Ops, draw: Draw) -> Call:
        def setting(name: str, dtype: torch.dtype) -> Tensor:
            values = torch.tensor({**_NEUTRAL, **choices}[name], dtype=dtype, device=draw.device)
            return values[draw.below(len(values), rows)]

        logits = _logits(draw, rows, columns, awkward)
        settings = SamplingRows(
            setting("temperature", torch.float32),
            setting("top_k", torch.int32),
            setting("top_p", torch.float32),
            setting("min_p", torch.float32),
            torch.randint(-(2**63), 2**63 - 1, (rows,), generator=draw.generator).to(draw.device),
            draw.below(2**31, rows),
        )
        token_ids = draw.ints(torch.arange(columns) * 3) if reduced else None
        return Call(lambda: ops.sample(logits, settings, token_ids=token_ids), logits.nbytes)

    return Case("sample", f"{label}, {rows} x {columns}", prepare)


def logprobs(rows: int, columns: int, top: int, *, awkward: bool = False) -> Case:
    def prepare(ops: Ops, draw: Draw) -> Call:
        logits, tokens = _logits(draw, rows, columns, awkward), draw.below(columns, rows)
        return Call(lambda: ops.logprobs(logits, tokens, top), logits.nbytes)

    return Case("logprobs", f"best {top}, {rows} x {columns}", prepare)


def _logits(draw: Draw, rows: int, columns: int, awkward: bool) -> Tensor:
    logits = draw.normal(rows, columns + 16, scale=2)[:, 16:]
    if awkward:
        logits[::2] = logits[::2].round()  # ties at every cut, and zeros of both signs
        logits[::3, 1::4] = -torch.inf
        logits[::5, 2::7] = torch.nan
    return logits


EDGE_CASES = [
    sample("greedy", 0, 19, {"temperature": (0,)}),
    sample("unfiltered", 24, 300, {}),
    sample("extremes", 6, 1, _EXTREMES),
    sample("extremes", 40, 19, _EXTREMES, awkward=True),
    sample("extremes, reduced vocabulary", 24, 1003, _EXTREMES, reduced=True, awkward=True),
    sample("extremes", 12, 9001, _EXTREMES, awkward=True),
    logprobs(0, 19, 2),
    logprobs(2, 37, 0),
    logprobs(3, 3, 5, awkward=True),
    logprobs(2, 9001, 20, awkward=True),
]
MODEL_CASES = [
    sample("greedy", 48, 151936, {"temperature": (0,)}),
    sample("top-p", 48, 151936, {"temperature": (0.7,), "top_p": (0.9,)}),
    sample("top-k and top-p", 48, 151936, {"temperature": (0.7,), "top_k": (20,), "top_p": (0.8,)}),
    sample("reduced vocabulary", 48, 32000, {"top_p": (0.9,)}, reduced=True),
    logprobs(48, 151936, 5),
]
