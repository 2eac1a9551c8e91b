"""The training loop. A step depends only on the step's number and the state, so a run resumes exactly."""

import random
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_api.errors import UserError
from pdserve_tools.training.answers import StoredAnswer
from pdserve_tools.training.circuits import writes_to_stream
from pdserve_tools.training.files import read_tensors, write_tensors
from pdserve_tools.training.model import DraftModel
from pdserve_tools.training.objective import answer_loss
from pdserve_tools.training.optimizer import Soap

ANSWERS_PER_STEP = 6

_RATE = 1e-3
_WARM_UP_STEPS = 8
_DECAYING_SHARE = 0.4
_SHUFFLED_TOGETHER = 256


class _Gradients(NamedTuple):
    tensors: tuple[Tensor, ...]
    first_overlap: float


def rate_scale(step: int, steps: int) -> float:
    """Flat, then falling to zero. A run can be given more steps, or fewer, at any time."""
    return min(step / _WARM_UP_STEPS, 1, (steps - step + 1) / (_DECAYING_SHARE * steps))


def answer_index(draw: int, count: int) -> int:
    """Shuffles only neighbours, so that the first pass keeps its order when answers are added."""
    epoch, place = divmod(draw, count)
    start = place - place % _SHUFFLED_TOGETHER
    group = range(start, min(start + _SHUFFLED_TOGETHER, count))
    return random.Random(f"{epoch} {start}").sample(group, len(group))[place - start]


class Trainer:
    """Takes training steps.

    Each of `pool`'s threads takes whole answers or parameters, so a busy core holds up no other.
    """

    def __init__(self, model: DraftModel, answers: Sequence[StoredAnswer], pool: Executor) -> None:
        self.step = 0
        self._model = model
        self._answers = answers
        self._pool = pool
        self._optimisers = {name: _optimiser(name, value) for name, value in model.named_parameters()}

    def advance(self, steps: int) -> float:
        """Takes the next of `steps`. Returns about how often the first proposals would be accepted."""
        draws = range(self.step * ANSWERS_PER_STEP, (self.step + 1) * ANSWERS_PER_STEP)
        batch = [gradients for gradients in self._pool.map(self._gradients, draws) if gradients]
        self.step += 1
        if not batch:
            return 0.0

        def update(index: int, optimiser: Soap) -> None:
            total = batch[0].tensors[index].clone()
            for gradients in batch[1:]:
                total += gradients.tensors[index]
            optimiser.update(total, self.step, rate_scale(self.step, steps))

        list(self._pool.map(update, range(len(self._optimisers)), self._optimisers.values()))
        return sum(gradients.first_overlap for gradients in batch) / len(batch)

    def save(self, path: Path) -> None:
        write_tensors(path, self._state() | {"step": torch.tensor(self.step)})

    def restore(self, path: Path) -> None:
        state = self._state()
        saved = read_tensors(path, [*state, "step"])
        if any(saved[name].shape != tensor.shape for name, tensor in state.items()):
            raise UserError(f"{path} is not a checkpoint of this draft; delete it to train from the start")
        for name, tensor in state.items():
            tensor.copy_(saved[name])
        self.step = int(saved["step"])

    def _state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{part}": tensor
            for name, optimiser in self._optimisers.items()
            for part, tensor in optimiser.state().items()
        }

    def _gradients(self, draw: int) -> _Gradients | None:
        answer = self._answers[answer_index(draw, len(self._answers))].read()
        if len(answer.top_ids) < 2:
            return None
        loss = answer_loss(self._model, answer, torch.Generator().manual_seed(draw))
        return _Gradients(torch.autograd.grad(loss.value, list(self._model.parameters())), loss.first_overlap)


def _optimiser(name: str, parameter: Tensor) -> Soap:
    """Matrices are rotated on the side of the residual stream or the context vector."""
    if name.endswith("_table"):
        return Soap(parameter, 0.03)
    if parameter.dim() == 1:
        return Soap(parameter, 0.001 if name == "backbone.norm.weight" else 0.01)
    if name.startswith("markov."):
        return Soap(parameter, _RATE * (5 if name == "markov.from_head" else 1), (-2, -1))
    if name == "fuse":
        return Soap(parameter, _RATE / 2, (-1,))
    if writes_to_stream(name):
        return Soap(parameter, _RATE / 5, (-2, -1) if name.endswith("o_proj.weight") else (-2,))
    return Soap(parameter, _RATE, (-1,))
