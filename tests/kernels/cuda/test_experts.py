"""The three ways in which lines get to their experts, under the interpreter."""

import pytest
import torch

from pdserve_kernels.cuda.triton.launch import launch, recording
from pdserve_kernels.cuda.triton.products.inputs import lines_of
from pdserve_kernels.cuda.triton.products.job import ENTRY, Choices, Job, LineTiles
from pdserve_kernels.cuda.triton.products.sorting import sort_lines_kernel
from pdserve_kernels.interface import Experts
from pdserve_tools.selftest.cases.case import Draw
from pdserve_tools.selftest.cases.inputs import Packing, packed
from tests.kernels.cuda.interpreted import bounds_checked, interpreted_ops
from tests.kernels.cuda.same_bits import assert_a_norm_keeps_its_bits_after_experts

EXPERTS, HEIGHT = 6, 2


@pytest.mark.parametrize(
    "choices",
    [[[1, 4], [1, 1], [-1, 4], [1, 6], [1, 4]], [[0, 5], [2, 3]], [[-1, 6], [7, -3]], [[3] * 9] * 2],
    ids=["mixed", "all different", "none in the stack", "all the same"],
)
def test_few_lines_are_sorted_as_many_are(choices):
    chosen = torch.tensor(choices, dtype=torch.int32)
    x, lines = torch.arange(len(chosen))[:, None].repeat(1, 8).float(), chosen.numel()
    places = torch.full((2, *chosen.shape), 99, dtype=torch.int32)
    entries = torch.tensor([9, 0, 99], dtype=torch.int32).repeat(2, min(lines, lines // HEIGHT + EXPERTS), 1)
    assert entries.shape[2] == ENTRY.value
    tiles, unsorted = LineTiles(entries[1], HEIGHT), Choices(chosen, EXPERTS)
    with bounds_checked():
        launch(
            sort_lines_kernel, (EXPERTS + 1,), chosen, places[0], entries[0], lines, len(entries[0]), HEIGHT
        )
        spread = lines_of(Job(x, x.dtype, tiles=tiles, places=places[1], unsorted=unsorted))
    assert places[0].equal(places[1])
    many, few = ([tile for tile in each.tolist() if tile[1] < tile[2]] for each in entries)
    assert many == few
    assert spread[places[1][places[1] >= 0]].equal(x[torch.where(places[1] >= 0)[0]])


@pytest.mark.parametrize("by_token", [False, True])
def test_one_row_is_not_sorted_and_keeps_its_bits(by_token):
    draw, ops = Draw(torch.device("cpu"), torch.bfloat16, torch.bfloat16), interpreted_ops(torch.bfloat16)
    experts = ops.moe.pack(
        Experts(*(packed(draw, Packing(None), 32, 32, EXPERTS) for _ in range(3)), limit=7)
    )
    x, logits, ids = draw.activations(2, 32), draw.normal(2, EXPERTS), draw.ints([1, 0])
    table = draw.ints([[2, 2, 5], [0, 2, 3]])

    def run(rows):
        with bounds_checked(), recording() as launches:
            routing = (
                ops.moe.route_by_token(logits[rows], table, ids[rows], scale=1)
                if by_token
                else ops.moe.route(logits[rows], torch.zeros(EXPERTS), top=3, scale=1)
            )
            result = ops.moe.experts(x[rows], experts, routing)
        return result, any("sort" in each.kernel.__name__ for each in launches)

    (both, both_sort), (last, last_sorts) = run(slice(None)), run(slice(1, 2))
    assert both_sort and not last_sorts
    assert last.equal(both[1:]) and last.abs().max() > 0


def test_a_norm_has_the_same_bits_when_it_is_computed_with_the_sum():
    assert_a_norm_keeps_its_bits_after_experts(interpreted_ops(torch.bfloat16), 48)
