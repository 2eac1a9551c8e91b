"""The Triton and native ops on the request table do what the numpy ones do. Triton's compile."""

import dataclasses
import random

import pytest
import torch
from torch.utils._pytree import tree_map

from pdserve_kernels.cuda.triton import requests as triton_requests
from pdserve_kernels.cuda.triton.launch import recording
from pdserve_kernels.interface import Batch, SamplingRows
from pdserve_kernels.interface.requests import (
    FROM_TABLE,
    IN_PROMPT,
    NO_MASK,
    STOPS,
    VOID,
    Column,
    Entry,
    RequestTable,
    StepBuffers,
)
from pdserve_kernels.reference import requests
from pdserve_kernels.select import KernelError, load_ops, load_request_ops
from tests.kernels.ahead_of_time import REQUEST_KERNELS, compile_all

SLOTS, VOCABULARY, PAGES, PAGE_TOKENS, ROWS = 7, 4200, 600, 2, 640
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def make_table(generator):
    def ints(high, *shape):
        return torch.randint(high, shape, generator=generator, dtype=torch.int32)

    rows = ints(3, SLOTS, Column.PAGES + PAGES)  # so that drafts are often right
    rows[:, Column.PAGES :], rows[:, Column.LENGTH] = ints(1000, SLOTS, PAGES), 1 + ints(1100, SLOTS)
    rows[:, Column.TEMPERATURE : Column.MIN_LENGTH] = torch.rand(SLOTS, 10, generator=generator).view(
        torch.int32
    )
    rows[:, Column.SEED] *= -1
    rows[:, Column.MIN_LENGTH], rows[:, Column.ADJUSTS] = rows[:, Column.LENGTH] + 2, torch.arange(SLOTS) % 4
    flags = ints(2, SLOTS, VOCABULARY) * IN_PROMPT | ints(2, SLOTS, VOCABULARY) * STOPS
    biases = torch.randn(SLOTS, VOCABULARY, generator=generator).view(torch.int32)
    return rows, torch.cat([ints(3, SLOTS, VOCABULARY) | flags, biases], dim=1)


def make_entries(rng, lengths):
    """Decodes from the table, with and without the host's guesses, two chunks, and an empty sequence."""
    wanted = [
        (slot, rows, rows, FROM_TABLE, lengths[slot] - 1, rng.choice([0, 4]))
        for slot, rows in enumerate((1, 6, 17, 4))
    ]
    wanted += [(4, 530, 1, 7, 7, 530), (5, 3, 0, 0, 0, 4), (6, 0, 0, 0, 0, 0)]
    entries, firsts = [], [0, 0, 0]
    for entry in wanted:
        entries.append([*entry, *firsts])
        firsts = [firsts[0] + entry[1], firsts[1] + entry[2], firsts[2] + entry[5]]
    return torch.tensor(entries, dtype=torch.int32), firsts[1], firsts[2]


def make_buffers(device):
    def zeros(*shape, dtype=torch.int32):
        return torch.zeros(shape or ROWS, dtype=dtype, device=device)

    dtypes = torch.float32, torch.int32, torch.float32, torch.float32, torch.int64, torch.int32
    batch = Batch(*(zeros() for _ in range(6)), zeros(SLOTS, PAGES), ROWS)
    sampling = SamplingRows(*(zeros(dtype=dtype) for dtype in dtypes))
    return StepBuffers(batch, *(zeros() for _ in range(4)), sampling, *(zeros() for _ in range(4)))


def run(ops, device, seed):
    generator, rng = torch.Generator().manual_seed(seed), random.Random(seed)
    rows, by_token = make_table(generator)
    entries, samples, given = make_entries(rng, rows[:, Column.LENGTH].tolist())
    table, step = RequestTable(rows.to(device), by_token.to(device), PAGE_TOKENS), make_buffers(device)

    def ints(values):
        return torch.as_tensor(values, dtype=torch.int32).to(device)

    ops.scatter(
        table.rows, ints([[slot, Column.PAGES + page, page] for slot in (1, 4) for page in range(300)])
    )
    ops.build_batch(
        table, ints(entries), ints(rng.choices(range(3), k=given)), step, filler=[-1, 2][seed % 2]
    )
    step.sample_masks[:samples] = ints(rng.choices([NO_MASK, 0, 1, VOID], [4, 2, 2, 1], k=samples))
    logits = torch.randn(samples - 2, VOCABULARY + 8, generator=generator).to(device)[:, :VOCABULARY]
    masks = torch.randint(-(2**31), 2**31, (2, VOCABULARY // 32 + 1), generator=generator)
    ops.adjust_logits(logits, table, step, ints(masks), 2)
    following = step.token_ids[step.sample_rows[:samples] + 1].tolist()
    sampled = ints([[token + (rng.random() < 0.2), 0] for token in following])[:, 0]
    kept = ops.advance(table, ints(entries), step, sampled)
    found = dataclasses.asdict(step) | {
        "rows": table.rows,
        "by_token": table.by_token,
        "kept": kept,
        "logits": logits,
    }
    pages = -(-step.batch.lengths[:SLOTS, None] // PAGE_TOKENS)
    found["batch"]["page_table"] *= torch.arange(PAGES, device=device) < pages
    found["first_token_ids"][SLOTS - 1] = 0  # the empty one has none
    return tree_map(lambda each: each.cpu() if torch.is_tensor(each) else each, found)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_GPU)])
def test_triton_agrees_with_numpy(device):
    kept = set()
    for seed in range(4):
        expected = run(requests.RequestOps(), "cpu", seed)
        torch.testing.assert_close(run(triton_requests.RequestOps(), device, seed), expected)
        kept |= set(expected["kept"][:4].tolist())
    assert {0, 1} < kept


def native_ops():
    return load_request_ops(load_ops("native", torch.device("cpu"), torch.float32))


def test_the_native_ops_agree_with_numpy_bit_for_bit():
    for seed in range(8):
        expected = run(requests.RequestOps(), "cpu", seed)
        torch.testing.assert_close(run(native_ops(), "cpu", seed), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "field", [Entry.SLOT, Entry.ROWS, Entry.START, Entry.FIRST_ROW, Entry.FIRST_SAMPLE, Entry.FIRST_GIVEN]
)
@pytest.mark.parametrize("value", [-2, 10**6])
def test_the_native_ops_refuse_an_entry_that_points_outside(field, value):
    table = RequestTable(*make_table(torch.Generator().manual_seed(0)), PAGE_TOKENS)
    entries, given = torch.tensor([[0, 1, 1, 0, 0, 1, 0, 0, 0]]).int(), torch.zeros(1).int()
    native_ops().build_batch(table, entries, given, make_buffers("cpu"))
    entries[0, field] = value
    with pytest.raises(KernelError, match="out of range"):
        native_ops().build_batch(table, entries, given, make_buffers("cpu"))


def test_every_kernel_compiles_once():
    with recording() as launches:
        for seed in (0, 1):
            run(triton_requests.RequestOps(), "cpu", seed)
    assert sorted(kernel.name for kernel in compile_all(launches, 90)) == sorted(REQUEST_KERNELS)
