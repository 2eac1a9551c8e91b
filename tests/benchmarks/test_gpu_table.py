"""The GPU benchmark's arithmetic and table, and a whole run at tiny sizes."""

import json
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks.gpu.floors import Card, DenseFloors, ExpertFloors, Size
from benchmarks.gpu.idle import IdleMeter
from benchmarks.gpu.load import Event, decode_result
from benchmarks.gpu.report import Report
from benchmarks.gpu.rows import Result, ServedRow, select
from benchmarks.gpu.serving import Setting
from benchmarks.gpu.shapes import real_config
from pdserve_api import UserError

CARD = Card("A card", "cuda", 4e12, 8e14)
LLAMA = DenseFloors.of(real_config("llama-8b"), CARD)


def cells(table):
    lines = [line.strip("|").split("|") for line in table.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip() for cell in line] for line in lines)
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def test_llamas_floors_follow_from_its_published_sizes():
    norms = 65 * 4096
    assert LLAMA.body + 2 * LLAMA.head + norms == 8_030_261_248
    assert LLAMA.decode(1, 1000) == pytest.approx((15.01e9 + 1000 * 2**17) / 4e12, rel=1e-3)
    assert LLAMA.decode(1024, 0) == pytest.approx(15.01e9 * 1024 / 8e14, rel=1e-3)
    assert LLAMA.prefill(8192) == pytest.approx((114.35e12 + 17.59e12) / 8e14, rel=1e-3)
    assert LLAMA.prefill(16) == pytest.approx(15.01e9 / 4e12, rel=1e-3)


def test_a_floor_counts_only_the_experts_that_a_step_uses():
    weights = {
        "embed.weight": Size(10**6, 10**6),
        "head.weight": Size(20, 10),
        "layers.0.attn.wq": Size(30, 30),
        "layers.0.ffn.shared_experts.w1": Size(10, 10),
        **{f"layers.0.ffn.experts.{index}.w1": Size(50, 100) for index in range(8)},
    }
    config = {"text_config": {"num_experts_per_tok": 2, "n_routed_experts": 8}}
    floors = ExpertFloors.of(config, weights, Card("", "", bytes_per_s=1, flops=10))
    assert [floors.decode(1), floors.decode(2)] == [60 + 100, 60 + 175]
    assert [floors.prefill(1), floors.prefill(100)] == [440, 2 * (40 + 200) * 100 / 10]


def test_a_decode_row_is_timed_only_while_all_its_streams_run():
    early = [Event(0, 0), Event(1, 1), Event(4, 1), Event(6, 2), Event(7, 2)]
    late = [Event(0, 0), Event(5, 1), Event(6, 2), Event(7, 2), Event(20, 1)]
    row = ServedRow(streams=2, prompt=100, output=6)
    assert decode_result([early, late], row, LLAMA) == Result(500, LLAMA.decode(2, 207) * 1e3, 12 / 20)
    assert "never all ran" in decode_result([early[:3], late], row, LLAMA).error


def test_the_idle_share_counts_only_readings_that_lie_within_its_span(monkeypatch):
    readings, has_read = iter([(10.0, 0), (10.9, 50), (11.0, 99), (12.0, 97)]), threading.Event()
    now = [None]

    def clock():
        now[0] = next(readings, None) or has_read.set() or (12.1, 0)
        return now[0][0]

    monkeypatch.setattr("benchmarks.gpu.idle.time", mock.Mock(monotonic=clock))
    monkeypatch.setattr(torch.cuda, "utilization", lambda device: now[0][1])
    with IdleMeter() as meter:
        has_read.wait()
    assert (meter.share(10, 12), meter.share(11.5, 12)) == (pytest.approx(0.02), None)


def test_the_table_compares_settings_and_leaves_peers_out_of_the_best():
    report = Report(None, ["wide"], ["other"])
    report.card = CARD
    report.add("prefill-8k", "pdserve", Result(error="out of\nmemory"))
    for column, ms in {"pdserve": 10, "wide": 8, "other": 5}.items():
        report.add("decode-1", column, Result(ms, 4))
    table = report.table()
    assert {row: list(found.values()) for row, found in cells(table).items()} == {
        "decode-1": ["4.00", "10.00 (0.40)", "8.00 (0.50)", "5.00 (0.80)", "1.25"],
        "prefill-8k": ["", "failed", "", "", ""],
    }
    assert "prefill-8k (pdserve): out of memory" in table
    assert "A card: 4 TB/s, 800 TFLOP/s" in table


def test_rows_and_variants_are_read_or_refused():
    assert select(["k3/prefill-*", "decode-1"]) == [
        "decode-1",
        "k3/prefill-4k",
        "k3/prefill-4k-skipping",
        "k3/prefill-at-32k",
    ]
    with pytest.raises(UserError, match="no row matches 'decode-2'"):
        select(["decode-1", "decode-2"])
    assert "throughput" not in select(["*"]) and "throughput" in select(["*", "throughput"])
    assert select(["decode-256-schemas-*"]) == ["decode-256-schemas-32", "decode-256-schemas-all"]
    base = Setting("pdserve", ("a=1",))
    assert base.varied("x:int4").manifest(Path("/model"))["spec"]["model"]["uri"] == "/model/int4"
    assert base.varied("x:b=[1,2],draft,c=3") == Setting("x", ("a=1", "b=[1,2]", "c=3"), draft=True)
    with pytest.raises(UserError, match="a variant is"):
        base.varied("b=2")
    with pytest.raises(UserError, match="maxBatchToken"):
        Setting("x", ("prefill.maxBatchToken=1",)).check(Path("/model"))


@pytest.mark.slow
def test_a_tiny_run_goes_on_past_a_peer_that_is_down(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--json", tmp_path / "results.json"]
        command += ["--rows", "decode-1", "prefill-1k", "k3/decode-64", "k3/prefill-at-32k", "--draft"]
        command += ["--profile", "--peer", f"down=http://127.0.0.1:{refusing.getsockname()[1]}"]
        run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert run.returncode == 1, run.stdout + run.stderr
    results, table = json.loads((tmp_path / "results.json").read_text()), cells(run.stdout)
    assert list(table) == ["decode-1", "prefill-1k", "k3/decode-64", "k3/prefill-at-32k"]
    for row, columns in results["rows"].items():
        assert columns["pdserve"]["error"] is None, run.stdout
        assert table[row]["pdserve"].startswith(f"{columns['pdserve']['ms']:.2f} (")
        assert results["profiles"][row]
    assert [columns["down"] for columns in table.values()] == ["failed", "failed", "", ""]
    assert "Cannot connect" in results["rows"]["decode-1"]["down"]["error"]
