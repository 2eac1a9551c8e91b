"""Runs the steps in order, and prints each as it ends."""

import itertools
import json
import signal
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from pdserve_api.errors import UserError
from pdserve_api.manifest import load_manifest
from pdserve_api.spec import ROLES, Spec
from pdserve_cli.bench import answers
from pdserve_cli.bench.gsm8k import read_questions
from pdserve_cli.bench.report import result_files
from pdserve_cli.outputs import make_room
from pdserve_cli.qualify.machine import check_machine, count_gpus, selftest_logs
from pdserve_cli.qualify.scores import ACCEPTANCE, ACCURACY, SERVERS_LOG, Exam, score
from pdserve_cli.qualify.steps import Step, conclusion

_RECORD = "qualify.json"


def run_steps(manifest: Path, overrides: Sequence[str], exam: Exam, output: Path) -> int:
    """Returns the exit code. A step that fails does not stop the later ones."""
    spec = load_manifest(manifest, overrides).spec
    questions, gpus = read_questions(exam.file) if exam.file else [], count_gpus(spec)
    scores: Iterable[Step] = score(manifest, overrides, spec, exam, questions, output)
    if obstacle := _obstacle(spec, gpus, has_questions=bool(questions)):
        scores = [Step(name, "not run", obstacle) for name in (ACCURACY, ACCEPTANCE)]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its processes are stopped too
    steps: list[Step] = []
    try:
        output.mkdir(parents=True, exist_ok=True)
        logs = dict.fromkeys([output / SERVERS_LOG, *selftest_logs(gpus, output)], b"")
        records = {output / _RECORD: b'[\n {\n  "name": ', output / answers.FILE_NAME: b'{"questions":'}
        make_room(logs | records | result_files(output))
        print(f"Logs go to {output}. On a GPU, the first selftest takes minutes.", file=sys.stderr)
        for step in itertools.chain(check_machine(spec, gpus, output), scores):
            print(step, file=sys.stderr, flush=True)
            steps.append(step)
            (output / _RECORD).write_text(json.dumps([each._asdict() for each in steps], indent=1) + "\n")
    except OSError as error:
        raise UserError(f"cannot write {error.filename or output}: {error.strerror}") from None
    line, code = conclusion(steps)
    print("", *steps, "", line, sep="\n")
    return code


def _obstacle(spec: Spec, gpus: int, *, has_questions: bool) -> str | None:
    """Says why the model cannot be scored here, before its weights are downloaded."""
    ranks = max(spec.workers(role).parallelism.ranks for role in ROLES)
    if (gpus or spec.device == "cuda") and ranks > gpus:
        return f"a worker of this manifest needs {ranks} GPU{'s' * (ranks > 1)}, and this machine has {gpus}"
    return None if has_questions else "give the questions with --gsm8k"
