"""Stores the target's answers on disk, one file each, with all that training needs of the target."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from pdserve_api.wire import Sampling
from pdserve_tools.training.files import read_tensors, write_tensors
from pdserve_tools.training.prompts import Job


class Answer(NamedTuple):
    tokens: Tensor  # int64 [prompt + answer]
    taps: Tensor  # bfloat16 [prompt + answer - 1, taps * hidden]; the last token was never an input
    top_ids: Tensor  # int32 [answer, top]: the target's likeliest choices for each answer token
    top_logprobs: Tensor  # float32 [answer, top]

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.top_ids)


class StoredAnswer(NamedTuple):
    path: Path
    source: str
    sampling: Sampling

    def read(self) -> Answer:
        return Answer(**read_tensors(self.path, Answer._fields))

    def write(self, answer: Answer) -> None:
        write_tensors(self.path, answer._asdict())


def stored_answers(folder: Path, job: Job) -> list[StoredAnswer]:
    return [
        StoredAnswer(folder / f"{job.name}-{index}.safetensors", job.source, sampling)
        for index, sampling in enumerate(job.samplings)
    ]
