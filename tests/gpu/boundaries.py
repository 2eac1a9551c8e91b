"""Finds tokens that were lost or repeated, and state that was restored wrongly, with no run to compare with.

Two things hold in any run:

- A token is drawn with the noise of its seed and position, so its logprob plus that noise is the maximum
  over the vocabulary: at temperature 1, a standard Gumbel variable. A token that has moved meets another
  position's noise, and falls short by about its own logprob.
- Its logprob is what a fresh pass over the finished sequence gives it, bit for bit.
"""

from dataclasses import dataclass, field

import torch

from pdserve_kernels.reference.sampling import gumbel_noise

LEAST_DRAW = -3.5  # with a top_p of 0.9, one honest token in 10^12 is lower


@dataclass
class Stream:
    """A request that samples at temperature 1, and what it has received."""

    seed: int
    prompt: list
    length: int
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish: str | None = None
    rescored: list = field(default_factory=list)  # the logprobs of `tokens`, sent again as a prompt

    def draws(self):
        positions = torch.arange(len(self.tokens)) + len(self.prompt)
        noise = gumbel_noise(torch.tensor(self.seed), positions, torch.tensor(self.tokens))
        return (_numbers(self.logprobs) + noise).nan_to_num(nan=-torch.inf, neginf=-torch.inf)

    def errors(self):
        differences = _numbers(self.logprobs) - _numbers(self.rescored)
        return differences.abs().nan_to_num(nan=torch.inf, posinf=torch.inf)

    def faults(self):
        if (len(self.tokens), len(self.logprobs), self.finish) != (self.length, self.length, "length"):
            return [f"it ended with {self.finish} after {len(self.tokens)} of {self.length} tokens"]
        failures = {
            "a logprob is not a number": self.errors().isinf(),
            "a token was not drawn for its position": self.draws() < LEAST_DRAW,
            "logprobs differ from a fresh pass's": self.errors() > 0,
        }
        return [
            f"{what}: {len(places)} times, from token {places[0]} to {places[-1]}"
            for what, failed in failures.items()
            if (places := failed.nonzero().flatten().tolist())
        ]


def faults(streams):
    return [f"seed {stream.seed}: {fault}" for stream in streams for fault in stream.faults()]


def summary(streams):
    """The figures that `faults` judges, beside their limits."""
    errors = torch.cat([stream.errors() for stream in streams])
    draws = torch.cat([stream.draws() for stream in streams])
    return (
        f"{errors.count_nonzero()} of {len(errors)} logprobs differ from a fresh pass, "
        f"by up to {errors.max():.2g}; least draw {draws.min():.2f} (limit {LEAST_DRAW}), "
        f"mean {draws.mean():.2f}"
    )


def _numbers(logprobs):
    """JSON has null for NaN, which is what a poisoned page leads to."""
    return torch.tensor([torch.nan if value is None else value for value in logprobs], dtype=torch.float64)
