"""The ops together, as a small model: against transformers, and bit for bit against themselves."""

import pytest
import torch
from torch.testing import assert_close
from transformers import Qwen3Config, Qwen3ForCausalLM

from pdserve_kernels.select import load_ops
from tests.kernels.cases import Decoder, PagedPool, attend, ints, sampling_rows, strided

LENGTHS = [70, 9, 20]


def run(decoder, prompts, dtype, *, chunks, page_tokens):
    """Each prompt's logits, when every step takes the next `chunks[i]` tokens of prompt `i`."""
    pool = decoder.pool(list(map(len, prompts)), page_tokens, dtype)
    results = [[] for _ in prompts]
    for step in range(max(map(len, prompts))):
        spans = {i: range(len(prompts[i]))[step * size : (step + 1) * size] for i, size in enumerate(chunks)}
        if spans := {i: span for i, span in spans.items() if span}:
            ids = torch.cat([prompts[i][span.start : span.stop] for i, span in spans.items()])
            logits = decoder.logits(ids, pool.cache, pool.batch(spans))
            for i, part in zip(spans, logits.split(list(map(len, spans.values()))), strict=True):
                results[i].append(part)
    return [torch.cat(parts) for parts in results]


@pytest.fixture
def prompts():
    return [torch.randint(Decoder.VOCABULARY, (length,), dtype=torch.int32) for length in LENGTHS]


def test_logits_match_transformers(ops, dtype, prompts):
    config = Qwen3Config(
        vocab_size=Decoder.VOCABULARY,
        hidden_size=Decoder.HIDDEN,
        intermediate_size=Decoder.MLP,
        num_hidden_layers=1,
        num_attention_heads=Decoder.HEADS,
        num_key_value_heads=Decoder.KV_HEADS,
        head_dim=Decoder.HEAD_DIM,
        tie_word_embeddings=True,
    )
    oracle, weights = Qwen3ForCausalLM(config).requires_grad_(False), Decoder.random_weights()
    oracle.load_state_dict(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})
    results = run(Decoder(ops, weights), prompts, dtype, chunks=[32, 1, 6], page_tokens=4)
    for prompt, logits in zip(prompts, results, strict=True):
        tolerance = 2e-5 if dtype == torch.float32 else 0.06
        assert_close(logits, oracle(prompt[None].long()).logits[0], atol=tolerance, rtol=0)


def test_bits_depend_on_neither_batch_chunk_page_nor_threads(ops, dtype, prompts):
    decoder = Decoder(ops, Decoder.random_weights())
    ops.set_threads(1)
    alone = [run(decoder, [prompt], dtype, chunks=[len(prompt)], page_tokens=16)[0] for prompt in prompts]
    for threads, chunks, page_tokens in [(1, [1, 1, 1], 1), (2, [6, 2, 5], 7), (5, [37, 9, 3], 128)]:
        ops.set_threads(threads)
        together = run(decoder, prompts, dtype, chunks=chunks, page_tokens=page_tokens)
        assert all(map(torch.equal, alone, together))


def test_bits_of_a_product_do_not_depend_on_the_row_count(native):
    x, weight = torch.randn(60, 1400), native.pack(torch.randn(70, 1400))
    whole = native.linear(x, weight)
    for count in range(1, 9):
        assert torch.equal(native.linear(x[-count:], weight), whole[-count:])


def test_bits_of_windowed_attention_do_not_depend_on_the_chunk(native, dtype):
    pool = PagedPool([150], page_tokens=5, kv_heads=1, head_dim=32, dtype=dtype)
    pool.fill([torch.randn(150, 1, 32)], [torch.randn(150, 1, 32)])
    queries = strided(150, 32)

    def attended(start, stop):
        batch = pool.batch({0: range(start, stop)})
        return attend(native, queries[start:stop], pool.cache, batch, scale=0.2, window=21)

    assert torch.equal(attended(0, 150), torch.cat([attended(row, row + 1) for row in range(150)]))


def test_the_reference_reads_nothing_on_the_host():
    ops = load_ops("reference", torch.device("meta"), torch.bfloat16)
    weights = {name: weight.to("meta") for name, weight in Decoder.random_weights().items()}
    pool = PagedPool([9, 4], page_tokens=4, kv_heads=2, head_dim=16, dtype=torch.bfloat16)
    cache, batch, rows = map(
        on_meta, (pool.cache, pool.batch({0: range(8, 9), 1: range(4)}), sampling_rows(2))
    )
    with torch.device("meta"):
        logits = Decoder(ops, weights).logits(ints([1] * 5), cache, batch)
        last = ops.concat([ops.take_rows(logits, ints([0, 4]))])
    tokens = ops.sample(last, rows)
    assert (logits.dtype, tokens.dtype, tokens.shape) == (torch.float32, torch.int32, (2,))
    assert [part.shape for part in ops.logprobs(last, tokens, 3)] == [(2,), (2, 3), (2, 3)]


def on_meta(record):
    fields = (getattr(record, name) for name in record.__slots__)
    return type(record)(*(each.to("meta") if isinstance(each, torch.Tensor) else each for each in fields))
