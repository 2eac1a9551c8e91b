"""A stream reuses its own freed memory at once, so a graph's branches must not share one too early."""

import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from pdserve_kernels.cuda.graphs import Graphs


@pytest.fixture
def graphs(monkeypatch):
    """Runs functions as a capture does, on streams that only have an identity."""
    current = [mock.Mock()]

    @contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: mock.Mock())
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "stream", on)
    graphs = Graphs(torch.device("cpu"))
    graphs._is_capturing = True
    return graphs


def test_a_stream_that_a_branch_has_joined_is_idle_only_once_that_branch_is_joined(graphs):
    inner = []
    outer = graphs.beside(lambda: inner.append(graphs.beside(torch.cuda.current_stream)()))
    assert graphs.beside(torch.cuda.current_stream)() not in inner
    outer()
    later = [graphs.beside(torch.cuda.current_stream) for _ in range(3)]
    assert inner[0] in [join() for join in later]


def test_arguments_live_until_the_trunk_has_waited_for_their_branch(graphs):
    x = torch.zeros(1)
    alive, first = weakref.ref(x), graphs.beside(len, x)
    del x
    second = graphs.beside(first)
    assert alive() is not None
    second()
    assert alive() is None
