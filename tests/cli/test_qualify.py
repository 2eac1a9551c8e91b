"""`pdserve qualify` passes only what it ran and found right."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from pdserve_api import load_manifest
from pdserve_api.launch import ParallelConfig
from pdserve_cli.qualify import machine, run
from pdserve_cli.qualify.scores import PUBLISHED, Exam, judge_acceptance, judge_accuracy
from pdserve_cli.qualify.steps import Step, conclusion
from pdserve_tools.selftest import collectives, processes
from pdserve_tools.selftest.checks import Finding
from pdserve_tools.tiny import write_tiny
from pdserve_worker.distributed.backends import connect_mesh, hosting_rendezvous
from pdserve_worker.distributed.group import Group
from tests.support.deployment import write_manifest
from tests.support.workers import launch_for

EXAMPLES = Path(__file__).parents[2] / "examples"
CPU, GLM = torch.device("cpu"), PUBLISHED["glm-5.2"]
EXAM = Exam(None, "auto", None, 8, 8)
WHOLE = {"questions": 1319, "asked": 1319, "accuracy": 0.94, "errors": 0, "truncations": 0}


def example(name, *overrides):
    return load_manifest(EXAMPLES / f"{name}.yaml", overrides).spec


def test_the_examples_find_their_published_figures():
    assert EXAM.figures(example("deepseek-v4.1")).accuracy == 0.9644
    assert EXAM.figures(example("glm-5.2")) == GLM
    assert EXAM.figures(example("smollm2")) is None
    assert replace(EXAM, published="glm-5.2").figures(example("smollm2")) == GLM


@pytest.mark.parametrize(
    ("changes", "published", "verdict"),
    [
        ({}, GLM, "ok"),
        ({"accuracy": 0.92}, GLM, "FAIL"),
        ({"errors": 1}, GLM, "FAIL"),
        ({"asked": 1300}, None, "FAIL"),
        ({"questions": 8, "asked": 8, "accuracy": 1}, GLM, "measured"),
        ({"questions": 8, "asked": 8, "accuracy": 0.5}, GLM, "FAIL"),
        ({}, None, "measured"),
    ],
)
def test_an_accuracy_passes_only_near_the_published_one(changes, published, verdict):
    assert judge_accuracy(WHOLE | changes, published).verdict == verdict


@pytest.mark.parametrize(
    ("length", "overrides", "verdict"),
    [
        (3.6, [], "ok"),
        (3.2, [], "FAIL"),
        (3.6, ["speculative.blockSize=4"], "measured"),
        (3.6, ["speculative=null"], "not run"),
    ],
)
def test_an_acceptance_length_passes_only_near_the_published_one(length, overrides, verdict):
    figures = {"spec_steps": 100, "acceptance_length": length}
    assert judge_acceptance(figures, GLM, example("glm-5.2", *overrides)).verdict == verdict


@pytest.mark.parametrize(("verdict", "code"), [("ok", 0), ("measured", 0), ("not run", 3), ("FAIL", 1)])
def test_the_exit_code_tells_a_failure_from_a_step_that_did_not_run(verdict, code):
    line, found = conclusion([Step("selftest", "ok", ""), Step("NCCL", verdict, "")])
    assert found == code
    assert line.startswith("Passed: selftest, NCCL." if verdict == "ok" else "Passed: selftest. ")


def test_a_model_that_needs_more_gpus_is_not_fetched(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "count_gpus", lambda spec: 1)
    monkeypatch.setattr(machine, "_selftest", lambda *_: Step("selftest", "ok", ""))
    monkeypatch.setattr(machine, "rdma_devices", list)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert run.run_steps(EXAMPLES / "glm-5.2.yaml", [], EXAM, tmp_path) == 3
    output = capsys.readouterr().out
    assert "needs 4 GPUs, and this machine has 1" in output
    assert output.endswith("Passed: selftest. Not run: NCCL, RDMA, GSM8K, acceptance length.\n")


def _in_three_threads():
    def check(rank):
        return collectives.check_group(connect_mesh(launch, rank, rendezvous, CPU).tensor, CPU)

    launch = launch_for("none", ranks=ParallelConfig(tp=3))
    with hosting_rendezvous(launch) as rendezvous, ThreadPoolExecutor(3) as threads:
        return list(threads.map(check, range(3)))


def test_a_large_sum_and_a_row_alone_are_added_in_rank_order(monkeypatch):
    swapped, swap = [], Group.swap
    monkeypatch.setattr(Group, "swap", lambda self, x: swapped.append(x.numel()) or swap(self, x))
    assert all(passed for passed, _ in _in_three_threads())
    assert max(swapped) == 256 * 5040


def test_a_sum_in_the_librarys_own_order_is_found(monkeypatch):
    def all_reduce(group, x):
        group.backend.allreduce([total := x.clone()]).wait()
        return total

    monkeypatch.setattr(Group, "sum", all_reduce)
    assert all("wrong bits in a large sum" in detail for _, detail in _in_three_threads())


def _signalled(number, rank, device):
    if rank:
        os.kill(os.getpid(), number)
    return Finding(True, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "detail"),
    [
        (partial(_signalled, signal.SIGKILL), "rank 1 ended with code -9"),
        (partial(_signalled, signal.SIGSTOP), "1] did not end in 15 s"),
        (partial(machine._rdma, "mooncake", ["none"]), "UserError: transfer."),
    ],
)
def test_a_rank_that_dies_hangs_or_raises_fails_the_check(check, detail, monkeypatch):
    monkeypatch.setattr(processes, "PATIENCE_SECONDS", 15 if "15 s" in detail else 100)
    finding = processes.on_each_rank(check, "cpu", 2)
    assert not finding.passed and detail in finding.detail


@pytest.mark.slow
def test_all_that_a_cpu_allows(pdserve, tmp_path):
    model = write_tiny("glm_moe_dsa", tmp_path / "model", method="mtp")
    speculative = {"method": "mtp", "blockSize": 3}
    manifest = write_manifest(
        tmp_path / "m.yaml", model, "glm_moe_dsa", device="cpu", speculative=speculative
    )
    lines = (json.dumps({"question": f"What is {n} and 1000?", "answer": n + 1000}) for n in range(4))
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    options = ["--gsm8k=questions.jsonl", "--max-tokens=8", "--published=glm-5.2"]
    result = pdserve("qualify", manifest, *options, "--set=decode.parallelism.tp=2", cwd=tmp_path)
    print(result.stdout, result.stderr)
    steps = {
        each["name"]: each for each in json.loads((tmp_path / "qualify-results/qualify.json").read_text())
    }
    assert {name: each["verdict"] for name, each in steps.items()} == {
        "selftest": "ok",
        "NCCL": "not run",
        "gloo": "ok",
        "RDMA": "ok" if machine.rdma_devices() else "not run",
        "GSM8K": "FAIL",  # the weights are random
        "acceptance length": "FAIL",
    }
    assert "0.00% of 4 questions" in steps["GSM8K"]["detail"]
    assert "published 94.69%" in result.stdout and "published 3.745" in result.stdout
    assert result.returncode == 1
