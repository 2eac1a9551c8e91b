"""What surrounds the Triton kernels: choosing them, launching, interpreting, judging and capturing."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch._subclasses.fake_tensor import FakeTensorMode

from pdserve_kernels.cuda.graphs import Graphs
from pdserve_kernels.cuda.triton.launch import launch, recording
from pdserve_kernels.interface import Norm
from pdserve_kernels.select import KernelError, load_ops
from pdserve_tools.selftest.cases.case import error
from pdserve_tools.selftest.cases.catalogue import cases_for
from tests.kernels.cases import DECODER_OPS, DENSE_OPS, LARGE_FAMILY_OPS
from tests.kernels.cuda.interpreted import bounds_checked

CPU, META = torch.device("cpu"), torch.device("meta")


@triton.jit
def copy_kernel(source, destination, count: tl.constexpr):
    index = tl.arange(0, count)
    tl.store(destination + index, tl.load(source + index))


@triton.jit
def product_kernel(left, right, result):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(result + index, tl.dot(tl.load(left + index) + tl.load(left + index), tl.load(right + index)))


def test_triton_is_the_default_away_from_a_cpu(monkeypatch):
    monkeypatch.delenv("PDSERVE_KERNELS", raising=False)
    ops = load_ops(None, META, torch.bfloat16)
    assert (ops.name, ops.activation_dtype) == ("triton", torch.bfloat16)


def test_the_self_test_checks_every_op_of_the_triton_kernels():
    for device in (CPU, torch.device("cuda")):
        cases = cases_for(SimpleNamespace(name="triton", device=device))
        assert {case.op for case in cases} == DENSE_OPS | DECODER_OPS | LARGE_FAMILY_OPS | {"adapted_linear"}


def test_what_is_missing_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(KernelError, match="finds no GPU"):
        load_ops("triton", torch.device("cuda"), torch.bfloat16)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(KernelError, match="need the triton package"):
        load_ops("triton", CPU, torch.bfloat16)


def test_a_launch_refuses_mixed_devices_and_an_impossible_grid():
    x = torch.ones(2, 16, device=META)
    with pytest.raises(KernelError, match="rms_norm_kernel was given tensors on cpu and meta"):
        load_ops("triton", META, torch.float32).rms_norm(x, Norm(torch.ones(16), 1e-5))
    with pytest.raises(KernelError, match="the limit is"):
        launch(copy_kernel, (1, 65536), x, x, 16)


def test_fake_tensors_are_only_recorded():
    with FakeTensorMode(), recording() as launches:
        launch(copy_kernel, (1,), torch.ones(16), torch.ones(16), 16)
    assert [each.kernel for each in launches] == [copy_kernel]


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_the_interpreter_rounds_as_torch_does(narrow):
    values, rounded, widened = torch.randn(4096), torch.empty(4096, dtype=narrow), torch.empty(4096)
    launch(copy_kernel, (1,), values, rounded, 4096)
    launch(copy_kernel, (1,), rounded, widened, 4096)
    assert torch.equal(widened, values.to(narrow).float())


def test_the_interpreter_adds_and_multiplies_bfloat16():
    left, right, result = torch.randn(16, 16).bfloat16(), torch.randn(16, 16).bfloat16(), torch.empty(16, 16)
    launch(product_kernel, (1,), left, right, result)
    torch.testing.assert_close(result, 2 * left.float() @ right.float())


def test_a_stray_access_is_caught_and_leaves_triton_as_it_was():
    before = tl.load, triton.runtime.jit.JITFunction.__call__
    with pytest.raises(AssertionError, match="out of bounds"), bounds_checked():
        launch(copy_kernel, (1,), torch.ones(32)[:15], torch.ones(16), 16)
    assert (tl.load, triton.runtime.jit.JITFunction.__call__) == before


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([1.0, torch.nan], [1.0, 2.0]),
        ([1.0, 2.0], [1.0, torch.nan]),
        ([torch.inf], [-torch.inf]),
        ([1.0], [1.0, 1.0]),
        ([1, 1000], [1, 1001]),
        ([1.0, 1e-9], [0.0, 0.0]),
    ],
)
def test_what_no_tolerance_excuses(actual, expected):
    assert error(torch.tensor(actual), torch.tensor(expected)) == torch.inf


def test_the_order_of_a_capture(monkeypatch):
    """Torch's CUDA calls are stand-ins with the real signatures. tests/gpu replays real graphs."""
    calls = mock.MagicMock()
    for name in ("Stream", "CUDAGraph", "graph", "graph_pool_handle", "stream", "current_stream", "device"):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    torch.cuda.stream.return_value, torch.cuda.graph.return_value = calls.side, calls.graph
    torch.cuda.CUDAGraph.return_value.replay = calls.replay
    calls.function.side_effect = ["run", "captured"]

    graphs = Graphs(torch.device("cuda"))
    captured = graphs.capture(graphs.capture(calls.function))
    assert [captured(), captured(), captured()] == ["run", "captured", "captured"]  # one effect for each
    assert [name for name, _, _ in calls.mock_calls] == [
        *("side.__enter__", "function", "side.__exit__"),
        *("graph.__enter__", "function", "graph.__exit__"),
        *("replay", "replay"),
    ]
    side = torch.cuda.Stream.return_value
    torch.cuda.stream.assert_called_once_with(side)
    torch.cuda.graph.assert_called_once_with(
        torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), side, capture_error_mode="thread_local"
    )
