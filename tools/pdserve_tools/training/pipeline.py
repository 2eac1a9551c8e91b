"""`pdserve train-draft` from start to end. Each phase skips what the work folder already holds."""

import contextlib
import logging
import shutil
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from statistics import fmean

import msgspec
import torch

from pdserve_api.errors import UserError
from pdserve_kernels.interface import Ops
from pdserve_kernels.select import KernelError, load_ops
from pdserve_tools.training import prompts
from pdserve_tools.training.circuits import initialise
from pdserve_tools.training.evaluation import acceptance_lengths, calibrate, replay
from pdserve_tools.training.export import export_draft
from pdserve_tools.training.files import read_tensors, write_tensors
from pdserve_tools.training.generation import Generator
from pdserve_tools.training.model import DraftModel
from pdserve_tools.training.options import Options, locked, pin
from pdserve_tools.training.output import Output
from pdserve_tools.training.plan import Plan, make_plan
from pdserve_tools.training.spaces import Spaces
from pdserve_tools.training.statistics import Statistics, gather_statistics
from pdserve_tools.training.trainer import Trainer
from pdserve_worker.models import load_model

_HELD_OUT_ANSWER_TOKENS = 128
_CHECKPOINT_STEPS = 25
_EXPORT_STEPS = 250
_REPORT_SECONDS = 10

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def _on_one_core() -> Iterator[None]:
    _use_one_core()
    try:
        yield
    finally:
        torch.set_flush_denormal(False)  # unpacking FP4 weights needs denormal numbers


@_on_one_core()
def train_draft(options: Options) -> dict[str, float]:
    """Returns the held-out acceptance lengths."""
    plan = make_plan(options)
    try:
        ops = load_ops(None, torch.device("cpu"), torch.bfloat16)
    except KernelError as error:
        raise UserError(str(error)) from None
    ops.set_threads(options.threads)
    with locked(options.work), ThreadPoolExecutor(options.threads, initializer=_use_one_core) as pool:
        pin(options.work / "answers.json", plan.answer_settings, "choose another --work")
        remedy = "to reuse its answers, delete shape.json and checkpoint.safetensors there"
        pin(options.work / "shape.json", msgspec.to_builtins(plan.shape), remedy)
        _generate(plan, ops, plan.validation, min(options.answer_tokens, _HELD_OUT_ANSWER_TOKENS), "held-out")
        _generate(plan, ops, plan.training, options.answer_tokens, "training")
        return _train(plan, ops, pool)


def _use_one_core() -> None:
    """For the calling thread. Denormal numbers would slow its arithmetic many times over."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


class _Progress:
    def __init__(self, activity: str, done: int, total: int) -> None:
        self._activity, self._first, self._total = activity, done, total
        self._started = self._reported = time.monotonic()
        _log.info("%s: %d of %d", activity, done, total)

    def report(self, done: int, detail: str = "") -> None:
        now = time.monotonic()
        if now - self._reported >= _REPORT_SECONDS:
            minutes = (now - self._started) / (done - self._first) * (self._total - done) / 60
            _log.info("%s: %d of %d, %.0f min left%s", self._activity, done, self._total, minutes, detail)
            self._reported = now


def _generate(plan: Plan, ops: Ops, jobs: list[prompts.Job], answer_tokens: int, kind: str) -> None:
    missing = [job for job in jobs if not all(answer.path.exists() for answer in plan.answers([job]))]
    if not missing:
        return
    target, work = plan.target, plan.options.work
    tokens = sum(len(job.samplings) * (len(job.prompt) + answer_tokens) for job in missing)
    needed, free = tokens * len(target.taps) * target.config.hidden_size * 2, shutil.disk_usage(work).free
    if needed > free:
        raise UserError(
            f"the answers may need {needed / 1e9:.1f} GB, but {work} has {free / 1e9:.1f} GB free"
        )
    model = load_model(target.checkpoint, ops, "bfloat16", plan.positions)
    generator = Generator(model, ops, taps=target.taps, answer_tokens=answer_tokens, stop_ids=plan.stop_ids)
    total = len(plan.answers(jobs))
    before = total - len(plan.answers(missing))
    progress = _Progress(f"{kind} answers", before, total)
    for done, _ in enumerate(generator.answer(missing, work / "answers"), start=before + 1):
        progress.report(done)


def _statistics(plan: Plan) -> Statistics:
    """Kept when answers are added later, because the weights are learned in its coordinates."""
    path = plan.options.work / "statistics.safetensors"
    if not path.exists():
        _log.info("fitting the first weights")
        opening = len(prompts.shared_opening(plan.training))
        answers = (answer.read() for answer in plan.answers(plan.training))
        write_tensors(path, gather_statistics(answers, plan.target, max(opening, 1))._asdict())
    return Statistics(**read_tensors(path, Statistics._fields))


def build_model(plan: Plan) -> DraftModel:
    statistics = _statistics(plan)
    spaces = Spaces(plan.target, statistics, plan.shape.vocabulary, plan.shape.markov_rank)
    model = DraftModel(plan.target.config, plan.shape, spaces, plan.positions)
    initialise(model, statistics)
    return model


def _train(plan: Plan, ops: Ops, pool: Executor) -> dict[str, float]:
    steps, checkpoint = plan.options.steps, plan.options.work / "checkpoint.safetensors"
    model = build_model(plan)
    output = Output(plan.options.output, plan.target.checkpoint)
    trainer = Trainer(model, plan.answers(plan.training), pool)
    if checkpoint.exists():
        trainer.restore(checkpoint)
    if trainer.step > steps:
        raise UserError(f"{checkpoint} has had {trainer.step} steps already, which is more than --steps")
    progress, overlaps = _Progress("steps", trainer.step, steps), deque[float](maxlen=_CHECKPOINT_STEPS)
    while trainer.step < steps:
        overlaps.append(trainer.advance(steps))
        progress.report(trainer.step, f", first proposal {fmean(overlaps):.1%} right")
        if trainer.step % _CHECKPOINT_STEPS == 0 or trainer.step == steps:
            trainer.save(checkpoint)
        if trainer.step % _EXPORT_STEPS == 0 and trainer.step < steps:
            _publish(plan, model, ops, output, trainer.step)
    return _publish(plan, model, ops, output, steps)


def _publish(plan: Plan, model: DraftModel, ops: Ops, output: Output, step: int) -> dict[str, float]:
    replays = [replay(model, ops, answer) for answer in plan.answers(plan.validation)]
    lengths, calibration = acceptance_lengths(replays), calibrate(replays)
    export_draft(output, model, plan.target, calibration)
    figures = "; ".join(f"{name} {length:.2f}" for name, length in lengths.items())
    _log.info("step %d: held-out acceptance length: %s", step, figures)
    _log.info("wrote %s, with a calibration error of %.3f", plan.options.output, calibration.error)
    return lengths
