"""A prompt's rows skip the last layers that need not compute them. The oracle skips nothing."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve_api.launch import Speculation
from pdserve_kernels.interface import Batch
from pdserve_tools.tiny import write_tiny
from pdserve_worker.engine.engine import Engine
from pdserve_worker.models.interface import Cut
from pdserve_worker.models.layers.tails import cut_batch
from pdserve_worker.runner import shapes
from pdserve_worker.runner.shapes import Need, Shapes
from pdserve_worker.sequence import Chunk, Sequence, Step
from tests.support.drafts import draft_block
from tests.support.workers import launch_for, make_request, poisoned_worker, random_prompt

# Three layers follow the last that stores entries, and one of them chooses among that one's candidates.
V41 = {
    "num_hidden_layers": 5,
    "compress_ratios": [2, 1, 1, 1, 1],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1, 3],
    "candidate_source_layer_id": 1,
    "engram_layer_ids": [1],
    "dspark_target_layer_ids": [3, 4],
    "num_nextn_predict_layers": 1,
    "sliding_window": 8,
    "hc_sinkhorn_iters": 2,
}
V4 = {"num_hidden_layers": 2, "compress_ratios": [0, 4], "hc_sinkhorn_iters": 2, "draft": False}


def served(worker, **options):
    """Runs prompts in chunks, beside a stream. Returns the results and the pool after each step."""
    engine, seen = worker.engine, []
    stream, long, short = sequences = [
        Sequence(make_request(random_prompt(length, length), **options)) for length in (3, 170, 9)
    ]
    for sequence in sequences:
        worker.allocators[0].reserve(sequence, worker.pool.layout.pages_for(len(sequence.tokens) + 32))
    for step in (
        Step(chunks=[Chunk(stream, 0, 3), Chunk(long, 0, 71)]),
        Step([stream], [Chunk(short, 0, 9), Chunk(long, 71, 170)]),
        Step(sequences),
    ):
        result = engine.step(step, 1)
        for sequence, decoded in zip(step.decoding, result.decoded, strict=True):
            sequence.tokens += [sample.token for sample in decoded.samples]
        for chunk, first in zip(step.chunks, result.first_tokens, strict=True):
            chunk.sequence.tokens += [first.token] if first else []
        seen.append([result, *(state.memory[:-1].numpy().tobytes() for state in worker.pool.states)])
    drafted = [each.tolist() for each in draft_block(worker, long).logits] if engine.proposer else []
    return seen, long.prompt_logprobs, drafted


def loaded(monkeypatch, folder, *, skips, **launch):
    """Also returns the rows that each pass gives its last feed-forward network."""
    with monkeypatch.context() as patch:
        patch.setitem(Engine.__init__.__kwdefaults__, "skips", skips)
        worker = poisoned_worker(launch_for(folder, kv_cache_tokens=768, max_batch_tokens=128, **launch))
    layers, rows = worker.engine.runner._model._layers, []
    last = layers[max(layers)]

    def connection(state, sublayer, context):
        rows.append(len(context.token_ids))
        return last.feed_forward_connection(state, sublayer, context)

    layers[max(layers)] = dataclasses.replace(last, feed_forward_connection=connection)
    return worker, rows


@pytest.mark.parametrize(
    ("architecture", "config", "method", "padded", "expected_rows"),
    [
        ("llama", {}, None, False, [2, 3]),
        ("llama", {}, "eagle3", False, [9, 18]),
        ("qwen3_5", {}, None, False, [2, 3]),
        ("qwen3_5", {}, "mtp", False, [74, 114]),
        ("gemma3_text", {}, None, False, [2, 3]),
        ("glm_moe_dsa", {}, None, False, [2, 3]),
        ("deepseek_v3", {}, None, True, [64, 64]),
        ("kimi_k3", {}, None, False, [2, 3]),
        ("deepseek_v4", V4, None, False, [2, 3]),
        ("deepseek_v41", V41, None, False, [2, 3]),
        ("deepseek_v41", V41, "dspark", True, [64, 64]),
    ],
)
def test_skipping_changes_no_result_and_no_byte_of_the_pool(
    tmp_path, monkeypatch, architecture, config, method, padded, expected_rows
):
    monkeypatch.setattr(shapes, "_PROMPT_GRAPH_SEQUENCES", 8)  # so that these small graphs skip too
    folder = write_tiny(architecture, tmp_path, method=method, **config)
    draft = str(folder / "draft") if (folder / "draft").exists() else None
    speculation = method and Speculation(method=method, draft=draft, block_size=5)
    launch = {"architecture": architecture, "speculation": speculation, "pad_batches": padded}
    (whole, all_rows), (skipping, rows) = (
        loaded(monkeypatch, folder, skips=skips, **launch) for skips in (False, True)
    )
    assert served(skipping) == served(whole)
    assert rows[:2] == expected_rows
    assert all_rows[0] >= 74


def test_a_step_that_scores_a_prompt_computes_every_row(model, monkeypatch):
    (whole, _), (skipping, rows) = (loaded(monkeypatch, model, skips=skips) for skips in (False, True))
    _, scores, _ = found = served(skipping, prompt_logprobs=True)
    assert found == served(whole, prompt_logprobs=True)
    assert (len(scores), rows[:2]) == (169, [74, 109])


def test_a_graph_keeps_enough_rows_for_any_batch_that_fits_it():
    fitting = Shapes(chunk_tokens=8192, streams=4096, context=2**17, replay="padded", tails=(1,))
    for streams, prompt, kept, is_graph in (
        (0, 128, (), True),
        (0, 1024, (384,), True),
        (383, 897, (384,), True),
        (384, 896, (640,), True),
        (1152, 896, (1280,), False),
        (0, 8192, (64,), False),
    ):
        shape = fitting.fit([Need(streams + prompt, streams + 1, prompt, 1, [1] * streams + [prompt])])
        assert (shape.kept, shape.is_graph, shape in fitting.graphs) == (kept, is_graph, is_graph)
    scored = fitting.fit([Need(1024, 1, 1024, 1, None)])
    assert (scored.kept, scored.is_graph) == ((), False)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 5), st.data())
def test_a_cut_batch_has_a_run_of_each_sequences_last_rows(counts, tail, data):
    real = data.draw(st.integers(1, len(counts)))  # the others are padding
    rows = data.draw(st.integers(sum(min(count, tail) for count in counts[:real]), sum(counts)))
    counts = torch.tensor([*counts, 0, 0], dtype=torch.int32)
    starts = torch.tensor([0, *itertools.accumulate(counts.tolist())], dtype=torch.int32)
    slots = torch.arange(len(counts), dtype=torch.int32)
    owners, lengths = slots.repeat_interleave(counts), (counts + 20) * (counts > 0)
    positions = torch.arange(len(owners), dtype=torch.int32) - starts[owners] + 20
    batch = Batch(positions, 100 * owners + positions, owners, starts, lengths, slots, slots[:, None], 9)

    cut, index = cut_batch(batch, Cut(tail, rows))
    assert len(index) == cut.row_starts[-1] == rows
    for number, (start, stop) in enumerate(itertools.pairwise(cut.row_starts.tolist())):
        assert stop - start >= min(counts[number], tail) * (number < real)
        assert index[start:stop].tolist() == list(
            range(starts[number + 1] - stop + start, starts[number + 1])
        )
        assert cut.lengths[number] == lengths[number] * (stop > start)
    assert torch.equal(cut.row_sequences, owners[index])
    assert torch.equal(cut.cache_locations, 100 * cut.row_sequences + cut.positions)
