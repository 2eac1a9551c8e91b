from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pdserve_kernels.select import KernelError, load_ops
from tests.kernels.cases import Decoder, ints, random_norm, sampling_rows


@pytest.fixture
def fastest():
    ops = load_ops("native", torch.device("cpu"), torch.bfloat16)
    ops.set_threads(2)
    return ops


def test_replay_equals_eager_as_the_indices_change(native, dtype):
    decoder = Decoder(native, Decoder.random_weights())
    pool = decoder.pool([12, 12], 4, dtype)
    ids, batch, rows = ints([0] * 4), pool.batch({0: range(2), 1: range(2)}), sampling_rows(2, top_p=0.9)
    last_rows, calls = ints([1, 3]), []

    def step():
        calls.append(None)
        logits = decoder.logits(ids, pool.cache, batch)
        first = native.sample(native.take_rows(logits, last_rows), rows)
        chained = native.logits(native.embed(first, decoder.table), decoder.table, residual=logits[::2])
        return first, [chained, *native.logprobs(chained, native.sample(chained, rows), 3)]

    captured = native.capture(step)
    for start in range(0, 12, 2):
        moved = pool.batch(dict.fromkeys([0, 1], range(start, start + 2)))
        for name in ("positions", "cache_locations", "lengths", "page_table"):
            getattr(batch, name).copy_(getattr(moved, name))
        ids.random_(Decoder.VOCABULARY)
        rows.position.fill_(start)
        (first, rest), (eager_first, eager_rest) = captured(), step()
        assert all(map(torch.equal, [first, *rest], [eager_first, *eager_rest]))
    assert len(calls) == 6 + 1


def test_a_view_keeps_its_temporary_and_a_dropped_one_is_reused(fastest):
    x, norm, addresses = torch.randn(4, 64), random_norm(64), set()

    def function():
        view = fastest.concat([x])[1:3, 8:]
        for _ in range(20):
            addresses.add(fastest.rms_norm(x, norm).data_ptr())
        return view

    captured = fastest.capture(function)
    captured()
    x.normal_()
    assert torch.equal(captured(), x[1:3, 8:])
    assert len(addresses) == 1


def test_captured_functions_share_their_temporaries(fastest):
    x = torch.randn(9, 64)
    functions = [fastest.capture(lambda rows=rows: fastest.concat([x[-rows:]])) for rows in range(1, 10)]
    assert len({function().data_ptr() for function in functions}) == 1
    for rows, function in enumerate(functions, start=1):
        assert torch.equal(function(), x[-rows:])


def test_eager_ops_leave_a_captured_result_alone(fastest):
    x = torch.randn(4, 64)
    result = fastest.capture(lambda: fastest.concat([x]))()
    fastest.concat([-x])
    assert torch.equal(result, x)


def test_a_capture_inside_another_is_replayed_with_it(fastest):
    x = torch.randn(2, 8)
    inner = fastest.capture(lambda: fastest.concat([x]))
    outer = fastest.capture(lambda: fastest.concat([inner(), x]))
    inner(), outer()
    x.normal_()
    assert torch.equal(outer(), x.repeat(1, 2))


def test_a_bad_index_fails_one_call_only(fastest):
    x, index = torch.randn(3, 8), ints([0])
    captured = fastest.capture(lambda: fastest.take_rows(x, index))
    for row in (1, 2):  # first while recording, then in a replay
        index.fill_(3)
        with pytest.raises(KernelError, match="out of range"):
            captured()
        index.fill_(row)
        assert torch.equal(captured()[0], x[row])


def test_many_replays_from_another_thread_while_the_thread_count_changes(fastest):
    x, weight = torch.empty(6, 96), fastest.pack(torch.randn(96, 96) / 10)
    inputs = torch.randn(7, 6, 96)

    def chain():
        return fastest.linear(fastest.linear(fastest.linear(x, weight), weight), weight)

    def replay(step):
        fastest.set_threads(1 + step % 5)
        x.copy_(inputs[step % 7])
        return captured().clone()

    fastest.set_threads(1)
    captured, expected = fastest.capture(chain), []
    for rows in inputs:
        x.copy_(rows)
        expected.append(chain())
    with ThreadPoolExecutor(1) as thread:
        for step, result in enumerate(thread.map(replay, range(2000))):
            assert torch.equal(result, expected[step % 7])
