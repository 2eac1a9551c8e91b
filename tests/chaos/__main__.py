"""Mixed load on prefill and decode workers, while they are killed, frozen and thawed, and clients leave.

Every stream must equal its undisturbed run, and memory must return to where it began. Exits with 1 if not.
"""

import argparse
import asyncio
import contextlib
import io
import json
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

from pdserve_api import UserError
from pdserve_api.spec_to_launch import worker_roles
from pdserve_cli.outputs import make_room
from tests.chaos import targets
from tests.chaos.resources import MOMENTS, memory_in_use, not_returned
from tests.chaos.run import Run

_STARTED = time.monotonic()


def _parse_arguments():
    parser = argparse.ArgumentParser("make chaos ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=900, help="of faults; it takes about 90 to deal each kind once")
    add("--seed", type=int, default=0, help="decides the requests and the order of faults")
    add("--manifest", type=Path, default=Path(__file__).parents[2] / "examples" / "smollm2.yaml")
    add(
        "--shapes",
        nargs="+",
        metavar="NAME[=FOLDER]",
        help=f"serve these at once, in place of the manifest: {', '.join(targets.SHAPES)}. "
        "A folder keeps the random checkpoint, or has it already",
    )
    add("--set", action="append", default=[], metavar="PATH=VALUE")
    add("--streams", type=int, default=12, help="clients at once")
    add("--requests", type=int, default=32, help="different ones, each first run undisturbed")
    add("--output", type=Path, default=Path("build/chaos"), help="takes report.json and the servers' log")
    arguments = parser.parse_args()
    if not arguments.seconds >= 10 or min(arguments.streams, arguments.requests) < 1:
        parser.error("it takes at least 10 seconds, 1 stream and 1 request")
    if len({each.partition("=")[0] for each in arguments.shapes or []}) < len(arguments.shapes or []):
        parser.error("--shapes takes each name once")
    return arguments


def _log(line):
    print(f"{time.monotonic() - _STARTED:6.1f} s  {line}", file=sys.stderr, flush=True)


async def _drive(runs, note_memory):
    """The deployments share a card, so they keep in step, and all are idle when its memory is read."""
    async with contextlib.AsyncExitStack() as stack:
        for run in runs:
            await stack.enter_async_context(run.serving())
        for phase in (Run.warm_up, Run.disturb):
            async with asyncio.TaskGroup() as tasks:
                for run in runs:
                    tasks.create_task(phase(run))
            note_memory()
    return {run.name: run.report() for run in runs}


def _serve_and_disturb(runs):
    on_gpu, memory = torch.cuda.is_available() and runs[0].spec.device != "cpu", {}

    def note_memory(running=runs):
        processes = [process for run in running for process in run.deployment.processes()]
        moment = MOMENTS[len(memory)]
        memory[moment] = memory_in_use(processes, on_gpu=on_gpu)
        _log(f"{moment}: {', '.join(f'{size:,.0f} {what}' for what, size in memory[moment].items())}")

    note_memory(running=[])
    with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as stack:
        for run in runs:
            stack.enter_context(run.deployment)
        reports = asyncio.run(_drive(runs, note_memory))
    note_memory()
    problems = [f"{name}: {each}" for name, report in reports.items() for each in report.pop("problems")]
    problems += not_returned(memory, workers=sum(len(worker_roles(run.spec)) for run in runs))
    return {"deployments": reports, "memory": memory, "problems": problems}


def _print(report):
    for title, part in report["deployments"].items():
        print(f"\n{title}")
        for name, count in part["counts"].items():
            print(f"{name:<45}{count:>9,.0f}")
        print("\nmedians of each quarter of the run")
        for name, values in part["quarters"].items():
            print(f"{name:<26}", *(f"{value:6.0f}" for value in values))
    print(f"\n{'':<20}", *(f"{moment:>18}" for moment in MOMENTS))
    for what in report["memory"][MOMENTS[0]]:
        print(f"{what:<20}", *(f"{report['memory'][moment][what]:18,.0f}" for moment in MOMENTS))
    print("", *report["problems"], "FAILED" if report["problems"] else "passed", sep="\n")


def _main(scratch):
    arguments = _parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no frozen worker is left behind
    served = [targets.of_shapes(option, arguments.set, scratch) for option in arguments.shapes or []]
    runs = [
        Run(each, arguments, _log)
        for each in served or [targets.of_manifest(arguments.manifest, arguments.set)]
    ]
    arguments.output.mkdir(parents=True, exist_ok=True)
    make_room({arguments.output / name: b"" for name in ("report.json", "servers.log")})
    try:
        report = _serve_and_disturb(runs)
    finally:
        logs = "".join(f"==== {run.name}\n{run.deployment.output}" for run in runs)
        (arguments.output / "servers.log").write_text(logs, encoding="utf-8")
        _log(f"the servers' log is {arguments.output / 'servers.log'}")
    record = json.dumps({"arguments": vars(arguments)} | report, indent=1, default=str)
    (arguments.output / "report.json").write_text(record)
    _print(report)
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory(prefix="pdserve-chaos-") as folder:
            sys.exit(_main(Path(folder)))
    except (UserError, FileExistsError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
