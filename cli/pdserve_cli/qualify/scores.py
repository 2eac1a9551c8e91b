"""Serves the manifest, asks it GSM8K, and holds the results against published ones."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pdserve_api.errors import UserError
from pdserve_api.keys import client_api_key
from pdserve_api.spec import Spec
from pdserve_api.spec_to_launch import served_name
from pdserve_cli.bench import allow_open_files
from pdserve_cli.bench.gsm8k import Question
from pdserve_cli.bench.gsm8k_run import run_gsm8k
from pdserve_cli.bench.report import publish
from pdserve_cli.bench.session import Session
from pdserve_cli.endpoint import Endpoint
from pdserve_cli.qualify.steps import Step
from pdserve_cli.served import served, up_command

ACCURACY, ACCEPTANCE = "GSM8K", "acceptance length"
SERVERS_LOG = "servers.log"

_QUESTIONS = 1319  # in the test set
_STANDARD_ERRORS = 3  # by which an accuracy may be lower
_LEAST_ACCEPTANCE = 0.9  # of the published length, which came from other prompts


class Published(NamedTuple):
    accuracy: float
    temperature: float = 0
    top_p: float = 1
    acceptance: float | None = None
    block_size: int | None = None  # with which that length was reached


PUBLISHED = {
    "deepseek-v4.1-flash": Published(0.9644, temperature=0.7, top_p=0.9),
    "glm-5.2": Published(0.9469, acceptance=3.745, block_size=3),
}


@dataclass(frozen=True)
class Exam:
    file: Path | None
    published: str  # a key of `PUBLISHED`, or auto
    requests: int | None
    concurrency: int
    max_tokens: int

    def figures(self, spec: Spec) -> Published | None:
        wanted = spec.model.uri.lower() if self.published == "auto" else self.published
        return next((figures for name, figures in PUBLISHED.items() if name in wanted), None)


def score(
    manifest: Path, overrides: Sequence[str], spec: Spec, exam: Exam, questions: list[Question], output: Path
) -> Iterator[Step]:
    published = exam.figures(spec)
    sampling = published or Published(accuracy=0)
    body = {"max_tokens": exam.max_tokens, "temperature": sampling.temperature, "top_p": sampling.top_p}
    try:
        allow_open_files(exam.concurrency)
        with (
            (output / SERVERS_LOG).open("x+", errors="replace") as log,
            served(up_command(manifest, overrides, port=0), log, "the deployment") as url,
        ):
            session = Session(Endpoint(url, client_api_key()), {"model": served_name(spec)} | body, seed=0)
            report = run_gsm8k(
                session, questions, output, streams=exam.concurrency, limit=exam.requests, resume=False
            )
            publish(report, session, output)
    except UserError as error:
        yield Step(ACCURACY, "FAIL", f"{str(error).strip().splitlines()[-1]}; see {output / SERVERS_LOG}")
        yield Step(ACCEPTANCE, "not run", "no question was answered")
        return
    yield judge_accuracy(report.figures["gsm8k"], published)
    yield judge_acceptance(report.figures["gsm8k"], published, spec)


def judge_accuracy(figures: Mapping[str, float], published: Published | None) -> Step:
    asked, accuracy = figures["asked"], figures["accuracy"]
    detail = f"{accuracy:.2%} of {asked:,} questions, with {figures['truncations']:,} replies cut short"
    if unanswered := figures["errors"] + figures["questions"] - asked:
        return Step(ACCURACY, "FAIL", f"{detail}; {unanswered:,} of {figures['questions']:,} got no answer")
    if published is None:
        return Step(ACCURACY, "measured", f"{detail}; no published figure is known for this model")
    error = math.sqrt(published.accuracy * (1 - published.accuracy) / asked)
    least = published.accuracy - _STANDARD_ERRORS * error
    detail += f"; published {published.accuracy:.2%}, so at least {least:.2%}"
    if accuracy >= least and asked < _QUESTIONS:
        return Step(ACCURACY, "measured", f"{detail}; only all {_QUESTIONS:,} questions can pass")
    return Step.judged(ACCURACY, accuracy >= least, detail)


def judge_acceptance(figures: Mapping[str, float], published: Published | None, spec: Spec) -> Step:
    if not (speculation := spec.speculation("decode")).method:
        return Step(ACCEPTANCE, "not run", "the manifest has no speculative method")
    if not figures.get("spec_steps"):
        return Step(ACCEPTANCE, "not run", "no step verified a draft")
    length = figures["acceptance_length"]
    detail = f"{length:.3f} over {figures['spec_steps']:,} steps"
    if published is None or published.acceptance is None:
        return Step(ACCEPTANCE, "measured", f"{detail}; no published figure is known for this model")
    detail += f"; published {published.acceptance:.3f}"
    if speculation.block_size != published.block_size or speculation.verify == "adaptive":
        return Step(ACCEPTANCE, "measured", f"{detail}, but with static blocks of {published.block_size}")
    least = _LEAST_ACCEPTANCE * published.acceptance
    return Step.judged(ACCEPTANCE, length >= least, f"{detail}, so at least {least:.3f}")
