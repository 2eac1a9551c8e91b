"""Runs the benchmark, in an order that leaves the card and the cores alone while anything is timed."""

import json
import tempfile
import traceback
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.gpu import load, steps
from benchmarks.gpu.card import measure_card
from benchmarks.gpu.checkpoints import write_checkpoint
from benchmarks.gpu.floors import Card, DenseFloors
from benchmarks.gpu.precompile import precompile
from benchmarks.gpu.process import CALL_SECONDS, Process
from benchmarks.gpu.report import OWN, Report
from benchmarks.gpu.rows import (
    DRAFTED,
    FAMILIES,
    SERVED_MODEL,
    Result,
    StepRow,
    as_steps,
    served_rows,
    step_rows,
)
from benchmarks.gpu.serving import INT4_FOLDER, Setting, Up
from benchmarks.gpu.shapes import INT4, SHAPES, real_config
from benchmarks.servers import running
from pdserve_api import UserError
from pdserve_tools.tiny import tiny_config
from pdserve_worker.system.cores import usable_cores

_TINY_VOCABULARY = 16384  # so that nearly every token is a word
_STARTING_CORES = 4  # left to the checkpoint's writers and the server, while kernels compile
_MOST_SHARES = 6
_LOG_CHARACTERS = 2000


@dataclass(frozen=True)
class Plan:
    rows: list[str]
    settings: list[Setting]
    peers: dict[str, str]  # URLs by name
    checkpoint: Path | None  # a folder to keep it in
    tokenizer: Path | None  # a real one's folder
    write_only: bool
    idle: bool
    profile: bool
    tiny: bool


class Run:
    """Runs the benchmark once. What it starts ends with `stack`."""

    def __init__(self, plan: Plan, report: Report, stack: ExitStack) -> None:
        self._plan = plan
        self._report = report
        self._stack = stack
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._checkpoint = plan.checkpoint or self._scratch / SERVED_MODEL
        self._served = {
            name: replace(row, asks_for_ids=plan.tokenizer is not None)
            for name, row in served_rows(plan.rows, tiny=plan.tiny).items()
        }
        self._compiling: list[tuple[str, Process, Future[int]]] = []

    def run(self) -> None:
        plan = self._plan
        for setting in plan.settings:
            setting.check(self._checkpoint)
        must_write = bool(self._served or plan.write_only) and not self._has_checkpoint()
        first = self._process()
        models = {} if plan.write_only else self._models_in_process()
        processes = {model: self._process() for model in models}
        self._start_compiling({model: rows for model, rows in models.items() if model in FAMILIES})

        card = self._report.card = first.call(measure_card)
        if card.device != "cuda" and not plan.tiny:
            raise UserError("torch finds no GPU; --tiny tries the benchmark on a CPU")
        if must_write:
            draft = plan.checkpoint is not None or any(setting.draft for setting in plan.settings)
            first.submit(write_checkpoint, self._config(SERVED_MODEL), self._checkpoint, draft=draft).result()
            self._report.say(f"wrote {self._checkpoint}")
        int4 = self._checkpoint / INT4_FOLDER
        if self._served and any(each.int4 for each in plan.settings) and not (int4 / "config.json").exists():
            first.submit(write_checkpoint, self._config(SERVED_MODEL) | INT4, int4).result()
        first.close()
        if self._served and not plan.write_only:
            self._serve(card)
        self._finish_compiling()
        for model, rows in models.items():
            self._step(model, rows, processes[model], card)

    def _models_in_process(self) -> dict[str, dict[str, StepRow]]:
        models = {family: step_rows(self._plan.rows, family, tiny=self._plan.tiny) for family in FAMILIES}
        if self._plan.profile:
            models[SERVED_MODEL] = {name: as_steps(row) for name, row in self._served.items()}
        return {model: rows for model, rows in models.items() if rows}

    def _has_checkpoint(self) -> bool:
        folder, config = self._checkpoint, self._checkpoint / "config.json"
        if config.exists() and json.loads(config.read_bytes()) == self._config(SERVED_MODEL):
            return True
        if folder.exists() and any(folder.iterdir()):
            raise UserError(
                f"{folder} is neither empty nor this benchmark's whole checkpoint; choose another"
            )
        return False

    def _start_compiling(self, models: dict[str, dict[str, StepRow]]) -> None:
        if self._plan.tiny:
            return
        for model, rows in models.items():
            shares = min(_MOST_SHARES, max(1, (usable_cores() - _STARTING_CORES) // len(models)))
            for share in range(shares):
                process = self._process()
                job = process.submit(precompile, self._config(model), list(rows.values()), share, shares)
                self._compiling.append((model, process, job))

    def _finish_compiling(self) -> None:
        counts = []
        for model, process, job in self._compiling:
            try:
                counts.append(job.result(CALL_SECONDS))
            except Exception as error:  # the model's own process compiles what is missing, or shows the fault
                self._report.say(f"{model} was not all compiled ahead: {_described(error)}")
            process.close()
        if counts:
            self._report.say(f"{sum(counts)} kernels are ready")
        self._compiling = []

    def _serve(self, card: Card) -> None:
        clients = [self._process(load.__name__) for _ in range(load.CLIENTS)]
        for client in clients:
            client.wait()
        for setting in self._plan.settings:
            try:
                with running(Up(setting, self._checkpoint, self._scratch, self._plan.tokenizer)) as server:
                    self._report.say(f"{setting.name} started in {server.start_seconds:.0f} s")
                    if not self._load(clients, setting.name, server.url, card):
                        self._report.say(f"{setting.name}'s log ends:\n{_last_faults(server.log)}")
            except UserError as error:
                self._report.say(str(error))
                self._fail(
                    list(self._served),
                    setting.name,
                    f"{setting.name} did not start: {str(error).splitlines()[-1]}",
                )
        for name, url in self._plan.peers.items():
            self._load(clients, name, url, card)

    def _load(self, clients: list[Process], column: str, url: str, card: Card) -> bool:
        """Returns whether every row gave a time."""
        self._finish_compiling()
        config, results = self._config(SERVED_MODEL), []
        vocab_size, floors = config["vocab_size"], DenseFloors.of(config, card)
        for name, row in self._served.items():
            try:
                results.append(
                    load.measure_served(clients, url, row, vocab_size, floors, idle=self._plan.idle)
                )
            except Exception as error:
                results.append(Result(error=_described(error)))
            self._report.add(name, column, results[-1])
        return not any(result.error for result in results)

    def _step(self, model: str, rows: dict[str, StepRow], process: Process, card: Card) -> None:
        """Profiles last, since a profiler slows later launches. After a fault, a new process goes on."""
        jobs = [(name, False) for name in rows if model in FAMILIES]
        jobs += [(name, True) for name in rows if self._plan.profile]
        dspark = model == SERVED_MODEL and self._plan.settings[0].draft
        while jobs:
            is_loaded = False
            try:
                size = process.call(steps.load, self._config(model), list(rows.values()), card, dspark=dspark)
                self._report.say(f"{model} is loaded, with {size / 1e9:.1f} GB of weights")
                is_loaded = True
                while jobs:
                    name, is_profile = jobs[0]
                    if is_profile:
                        self._report.add_profile(name, process.call(steps.profile_kernels, rows[name]))
                    else:
                        self._report.add(name, OWN, process.call(steps.measure, rows[name]))
                    del jobs[0]
            except Exception as error:
                lost, jobs = (jobs[:1], jobs[1:]) if is_loaded else (jobs, [])
                self._report.say(f"{lost[0][0]} failed:\n{str(error.__cause__ or error)[-_LOG_CHARACTERS:]}")
                self._fail([name for name, is_profile in lost if not is_profile], OWN, _described(error))
                jobs = [job for job in jobs if job[0] != lost[0][0]]
            process.close()
            if jobs:
                process = self._process()

    def _fail(self, rows: list[str], column: str, error: str) -> None:
        for row in rows:
            self._report.add(row, column, Result(error=error))

    def _config(self, model: str) -> dict[str, Any]:
        name, draft = model.removesuffix(DRAFTED), model.endswith(DRAFTED)
        if not self._plan.tiny:
            return real_config(name, draft=draft)
        vocab_size = real_config(SERVED_MODEL)["vocab_size"] if self._plan.tokenizer else _TINY_VOCABULARY
        sizes: dict[str, Any] = {"vocab_size": vocab_size} if model == SERVED_MODEL else {}
        return tiny_config(SHAPES[name].architecture, draft=draft, **sizes)

    def _process(self, module: str = steps.__name__) -> Process:
        process = Process(module)
        self._stack.callback(process.close)
        return process


def _last_faults(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()
    return "\n".join(line for line in lines if '"error":null' not in line)[-_LOG_CHARACTERS:]


def _described(error: Exception) -> str:
    return "".join(traceback.format_exception_only(error)).strip()
