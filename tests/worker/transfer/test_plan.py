"""The transfer plan, judged by what the pools' own views read after it has been carried out."""

import zlib

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from pdserve_api.launch import ParallelConfig
from pdserve_api.layout import Component, StateLayout, whole_layout
from pdserve_api.wire import Inbox, Region
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.mesh import Mesh
from pdserve_worker.transfer.interface import LENGTH, as_pieces
from pdserve_worker.transfer.plan import frames, plan_pieces, plan_routes, planned_bytes

CPU = torch.device("cpu")
PAGES, SLOTS = 5, 3

KINDS = st.fixed_dictionaries(
    {
        "heads": st.sampled_from([1, 2, 4, 8]),
        "packed_bytes": st.integers(1, 40),
        "kind": st.sampled_from(["paged", "ring"]),
        "ratio": st.sampled_from([1, 2, 3]),
        "window": st.integers(1, 4),
    }
)
MODELS = st.lists(st.lists(KINDS, max_size=3), min_size=3, max_size=5).map(
    lambda layers: [
        Component(name=f"cache{index}", layer=layer, width=1, row_format="packed", **kind)
        for layer, kinds in enumerate(layers)
        for index, kind in enumerate(kinds)
    ]
)
TP = st.sampled_from([1, 2, 4])


def split(components, ranks, layers=5, page_size=2):
    """Each rank's layout."""
    page_size = whole_layout(page_size, components).page_tokens
    layouts = []
    for mesh in (Mesh.of(ranks, rank) for rank in range(ranks.count)):
        own = [
            structs.replace(part, first_head=heads.start, heads=len(heads))
            for part in components
            if part.layer in mesh.layers(layers)
            for heads in [mesh.kv_heads(part.heads)]
        ]
        layouts.append(StateLayout(page_size=page_size, components=tuple(own)))
    return layouts


def inbox_of(pool):
    pages, slots = (Region(state.memory.data_ptr(), state.units) for state in pool.states)
    return Inbox(endpoint="", group=0, layout=pool.layout, pages=pages, slots=slots)


def plan(senders, receivers, sources, destinations):
    """Each piece, with the pools that it joins."""
    inboxes = [inbox_of(pool) for pool in receivers]
    for index, sender in enumerate(senders):
        origins = [(state.memory.data_ptr(), state.unit_bytes) for state in sender.states]
        for route in plan_routes([pool.layout for pool in senders], index, inboxes):
            for piece in plan_pieces(route, origins, sources, destinations).tolist():
                yield sender, receivers[inboxes.index(route.inbox)], piece


def blocks(pool, units):
    """Each head's rows in a request's pages or slot, with the bytes that belong there."""
    for part in pool.layout.components:
        for place, unit in enumerate(units[part.request_scoped]):
            for head, rows in enumerate(pool[part][unit], start=part.first_head):
                random = np.random.default_rng(zlib.crc32(f"{part.label} {head} {place}".encode()))
                yield rows, torch.from_numpy(random.integers(1, 256, rows.shape, dtype=np.uint8))


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    MODELS,
    st.builds(ParallelConfig, tp=TP, pp=st.integers(1, 3), cp=st.integers(1, 2)),
    st.builds(ParallelConfig, tp=TP),
    st.tuples(st.permutations(range(PAGES)), st.permutations(range(PAGES)), st.integers(1, 3)),
    st.tuples(st.integers(0, SLOTS - 1), st.integers(0, SLOTS - 1)),
)
def test_each_needed_byte_is_written_once_and_no_other(model, prefill, decode, pages, slots):
    senders, receivers = (
        [Pool(layout, PAGES, CPU, SLOTS) for layout in split(model, ranks)] for ranks in (prefill, decode)
    )
    sources, destinations = ([pages[side][: pages[2]], [slots[side]]] for side in (0, 1))
    for pool in senders + receivers:
        pool.memory.zero_()
    for rows, content in (block for pool in senders for block in blocks(pool, sources)):
        rows.copy_(content)

    writes = {pool: Pool(pool.layout, PAGES, CPU, SLOTS) for pool in receivers}
    for counts in writes.values():
        counts.memory.zero_()
    total = 0
    for sender, receiver, (source, destination, length) in plan(senders, receivers, sources, destinations):
        source, destination = source - sender.memory.data_ptr(), destination - receiver.memory.data_ptr()
        receiver.memory.narrow(0, destination, length).copy_(sender.memory.narrow(0, source, length))
        writes[receiver].memory.narrow(0, destination, length).add_(1)
        total += length

    for pool, counts in writes.items():
        assert all(torch.equal(rows, content) for rows, content in blocks(pool, destinations))
        for state, units in zip(counts.states, destinations, strict=True):
            if pool.layout.scoped(request=state.request_scoped):
                assert state.memory[units].eq(1).all()
                state.memory[units] = 0
        assert not counts.memory.any()
    tokens = pages[2] * senders[0].page_tokens - 1
    assert total == planned_bytes([pool.layout for pool in receivers], tokens)
    everything = (part for pool in senders for part in pool.layout.components)
    assert whole_layout(2, everything) == whole_layout(2, model)


def dense(heads):
    return [
        Component(name=name, layer=layer, heads=heads, width=16, row_format="bfloat16")
        for layer in range(5)
        for name in ("keys", "values")
    ]


def pieces_between(model, prefill, decode, sources, destinations):
    senders, receivers = (
        [Pool(layout, 10, CPU) for layout in split(model, each)] for each in (prefill, decode)
    )
    return [
        (senders.index(sender), receivers.index(receiver), piece[LENGTH] / receiver.layout.page_bytes)
        for sender, receiver, piece in plan(senders, receivers, [sources, []], [destinations, []])
    ]


def test_neighbouring_pages_merge():
    assert pieces_between(dense(2), ParallelConfig(), ParallelConfig(), [2, 3, 4, 5], [7, 8, 9, 1]) == [
        (0, 0, 3),
        (0, 0, 1),
    ]


def test_a_stage_writes_its_layers_as_one_span():
    assert pieces_between(dense(2), ParallelConfig(pp=3), ParallelConfig(), [0], [4]) == [
        (0, 0, 0.4),
        (1, 0, 0.4),
        (2, 0, 0.2),
    ]


def test_a_replicated_cache_reaches_each_rank_once_from_senders_in_turn():
    pieces = pieces_between(dense(1), ParallelConfig(tp=2), ParallelConfig(tp=4), [0], [0])
    assert sorted(pieces) == [(0, 0, 1), (0, 2, 1), (1, 1, 1), (1, 3, 1)]


def test_a_page_spans_every_ratio_and_its_components_do_not_overlap():
    full, pooled = dense(2)[0], structs.replace(dense(2)[1], ratio=6)
    pool = Pool(StateLayout(page_size=4, components=(full, pooled)), 3, CPU)
    assert (pool[full].shape, pool[pooled].shape) == ((4, 2, 12, 16), (4, 2, 2, 16))  # with the scratch page
    pool[full].fill_(1), pool[pooled].fill_(2)
    assert pool[full].eq(1).all()
    assert pool.memory.numel() == 2 * (pool[full].numel() + pool[pooled].numel())


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), st.integers(1, 9))), st.integers(1, 20))
def test_frames_hold_the_same_bytes_in_the_same_order(rows, size):
    def each_byte(pieces):
        return [(source + at, target + at) for source, target, length in pieces for at in range(length)]

    whole = each_byte(rows)
    expected = [whole[start : start + size] for start in range(0, len(whole), size)]
    assert [each_byte(frame.tolist()) for frame in frames(as_pieces(rows), size)] == expected
