"""V4.1's memory of n-grams: huge hash tables, whose rows are gated into the streams."""

import itertools
import math

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, normalizers

from pdserve_api.errors import UserError
from pdserve_api.layout import Component
from pdserve_kernels.interface import NgramHash
from pdserve_worker.models.deepseek.config import DeepSeekConfig
from pdserve_worker.models.deepseek.residual import Streams
from pdserve_worker.models.deepseek.state import Shared
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.weights import Weights

_SEED_STRIDE = 10007


class Engram:
    """Adds n-gram embeddings to the streams. A ring holds earlier ids, so they travel and roll back."""

    def __init__(self, weights: Weights, shared: Shared, layer: int, hashing: NgramHash) -> None:
        config = shared.config
        streams, hidden, width = config.hc_mult, config.hidden_size, config.engram_head_dim
        rows = config.engram_num_embeddings[config.engram_layer_ids.index(layer)]
        self._ops = weights.ops
        self._eps = config.rms_norm_eps
        self._hashing = hashing
        self._padding = config.engram_pad_token_id
        self._table = weights.host_table("embed", rows, width)
        weights.ops.residual.map_table(self._table.matrix)
        self._projection = weights.matrix(
            "wkv", (streams + 1) * hidden, len(hashing.moduli) * width, quantisable=True
        )
        query, key = (weights.tensor(name, streams, hidden, mean=1) for name in ("q_weight", "k_weight"))
        self._weight = query * key
        ring = Component(
            name="ngram_ring",
            layer=layer,
            width=1,
            row_format="int32",
            kind="ring",
            window=config.engram_max_ngram_size,
        )
        self.components: tuple[Component, ...] = (ring,)

    def __call__(self, state: Streams, context: ForwardContext) -> Streams:
        token_ids, ring = context.token_ids, context.view(self.components[0])
        if (is_image := context.batch.images.is_image) is not None:  # no n-gram reaches into an image
            token_ids = token_ids.masked_fill(is_image[:, 0], self._padding)
        found = self._ops.residual.ngram_embed(
            token_ids, ring, context.batch, self._hashing, self._table.matrix
        )
        self._ops.caches.write_ring(token_ids[:, None], ring, context.batch)
        keys_and_value = self._ops.linear(context.own.take(found), self._projection)
        if context.own_image_rows is not None:
            keys_and_value.masked_fill_(context.own_image_rows, 0)
        streams = state.updated(self._ops)
        return Streams(
            self._ops.residual.ngram_update(streams, keys_and_value, self._weight, eps=self._eps), state.pre
        )


def ngram_hashes(weights: Weights, config: DeepSeekConfig) -> dict[int, NgramHash]:
    """Each Engram layer's constants. The checkpoint holds none: they follow from config and tokenizer."""
    if not config.engram_layer_ids:
        return {}
    device, ids = weights.ops.device, _token_map(weights, config)
    token_map = torch.tensor(ids, dtype=torch.int32, device=device)
    primes = filter(_is_prime, itertools.count(config.engram_vocab_size))
    bound = (2**63 - 1) // config.engram_compressed_vocab_size // 2
    hashes = {}
    for layer, rows in zip(config.engram_layer_ids, config.engram_num_embeddings, strict=False):
        draws = np.random.default_rng(_SEED_STRIDE * layer).integers(bound, size=config.engram_max_ngram_size)
        moduli = list(itertools.islice(primes, (config.engram_max_ngram_size - 1) * config.engram_n_heads))
        *offsets, needed = itertools.accumulate(moduli, initial=0)
        if needed > rows:
            raise UserError(
                f"{weights.checkpoint.folder / 'config.json'} is not supported: layer {layer}'s n-grams hash "
                f"to {needed} rows, but engram_num_embeddings gives it {rows}"
            )
        constants = (
            torch.tensor(part, device=device) for part in ((2 * draws + 1).tolist(), moduli, offsets)
        )
        hashes[layer] = NgramHash(token_map, ids[config.engram_pad_token_id], *constants)
    return hashes


def compress_vocabulary(tokenizer: Tokenizer) -> list[int]:
    """Tokens that differ only in case, accents or spacing share an id, numbered by first appearance."""
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    trim = normalizers.Strip()

    def key(token: int) -> str:
        text: str = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # a part of a character
            return str(tokenizer.id_to_token(token))
        folded: str = fold.normalize_str(text)
        return folded if folded == " " else trim.normalize_str(folded) or text

    ids: dict[str, int] = {}
    return [ids.setdefault(key(token), len(ids)) for token in range(tokenizer.get_vocab_size())]


def _token_map(weights: Weights, config: DeepSeekConfig) -> list[int]:
    if (tokenizer := weights.checkpoint.tokenizer()) is None:
        return [0] * config.vocab_size
    ids = compress_vocabulary(tokenizer)
    if (distinct := len(set(ids))) != config.engram_compressed_vocab_size:
        raise UserError(
            f"the tokenizer in {weights.checkpoint.folder} is not this model's: it has {distinct} distinct "
            f"tokens for Engram, but engram_compressed_vocab_size is {config.engram_compressed_vocab_size}"
        )
    return ids + [0] * (config.vocab_size - len(ids))


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
