"""Computes the least seconds that a card needs for a step: to read its bytes, or to do its arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

_BFLOAT16_BYTES = 2


class Card(NamedTuple):
    name: str
    device: str
    bytes_per_s: float  # of a copy, read plus written
    flops: float  # of a bfloat16 product


@dataclass(frozen=True)
class DenseFloors:
    """The floors of a Llama in bfloat16."""

    card: Card
    body: int  # parameters in the layers' matrices
    head: int
    kv_bytes: int  # for each token
    query_width: int  # summed over the layers

    @classmethod
    def of(cls, config: Mapping[str, Any], card: Card) -> Self:
        layers, hidden = config["num_hidden_layers"], config["hidden_size"]
        queries, keys = (
            config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads")
        )
        body = layers * hidden * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
        return cls(
            card, body, config["vocab_size"] * hidden, layers * 2 * keys * _BFLOAT16_BYTES, layers * queries
        )

    def decode(self, streams: int, context: float) -> float:
        """`context` counts the tokens of all streams together."""
        read = _BFLOAT16_BYTES * (self.body + self.head) + context * self.kv_bytes
        return max(read / self.card.bytes_per_s, 2 * (self.body + self.head) * streams / self.card.flops)

    def prefill(self, tokens: int) -> float:
        arithmetic = 2 * self.body * tokens + 2 * self.query_width * tokens**2
        read = _BFLOAT16_BYTES * (self.body + self.head)
        return max(arithmetic / self.card.flops, read / self.card.bytes_per_s)


class Size(NamedTuple):
    bytes: int
    values: int


@dataclass(frozen=True)
class ExpertFloors:
    """The floors of a mixture of experts whose tokens choose evenly. They count weights, not attention."""

    card: Card
    dense: Size
    experts: Size
    head: Size
    chosen: float  # the share of a layer's experts that one token takes

    @classmethod
    def of(cls, config: Mapping[str, Any], weights: Mapping[str, Size], card: Card) -> Self:
        text = config.get("text_config", config)
        active = text.get("num_experts_per_tok") or text["num_experts_per_token"]
        totals = dict.fromkeys(("dense", "experts", "head"), Size(0, 0))
        for name, size in weights.items():
            if "embed" not in name:  # a step reads only a few of its rows
                kind = (
                    "experts" if ".experts." in name else "head" if name.endswith("head.weight") else "dense"
                )
                totals[kind] = Size(totals[kind].bytes + size.bytes, totals[kind].values + size.values)
        experts = text.get("n_routed_experts") or text.get("num_local_experts") or text["num_experts"]
        return cls(card, **totals, chosen=active / experts)

    def decode(self, streams: int) -> float:
        used = 1 - (1 - self.chosen) ** streams
        return (self.dense.bytes + self.head.bytes + used * self.experts.bytes) / self.card.bytes_per_s

    def prefill(self, tokens: int) -> float:
        arithmetic = 2 * (self.dense.values + self.chosen * self.experts.values) * tokens
        read = self.dense.bytes + self.experts.bytes
        return max(arithmetic / self.card.flops, read / self.card.bytes_per_s)
