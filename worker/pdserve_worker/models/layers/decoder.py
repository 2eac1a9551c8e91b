"""Assembles a model with a plain residual and grouped-query attention from the layers that a family loads."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from pdserve_kernels.interface import Matrix
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.distributed.ops import VocabularyShare
from pdserve_worker.models.interface import context_within
from pdserve_worker.models.layers.attention import AttentionStyle, GroupedQueryAttention
from pdserve_worker.models.layers.decoder_config import DecoderConfig
from pdserve_worker.models.layers.residual import PlainResidual, PreNorm, pre_norm_layer
from pdserve_worker.models.layers.stack import DecoderLayer, Sublayer, Transformer
from pdserve_worker.models.layers.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Site:
    """The place of one layer, with what it needs of the whole model."""

    weights: Weights
    config: DecoderConfig
    index: int  # an MTP layer's lies past the model's own
    max_context: int
    rotary: Callable[[DecoderConfig], Tensor]

    def attention(self, style: AttentionStyle, config: DecoderConfig | None = None) -> Sublayer:
        """`config` is this layer's own, where layers differ. A window that no context outgrows has pages."""
        config = config or self.config
        ring = (config.window(self.index) or self.max_context) < self.max_context
        style = replace(style, ring=ring, cache_prefix="draft_" * (self.index >= config.num_hidden_layers))
        return GroupedQueryAttention(
            self.weights.under("self_attn"), config, self.index, style, self.rotary(config)
        )

    def pre_norm(self, mixer: Sublayer, feed_forward: Sublayer) -> DecoderLayer[Tensor]:
        return pre_norm_layer(
            self.weights, mixer, feed_forward, self.config.hidden_size, self.config.rms_norm_eps
        )


class MtpNames(NamedTuple):
    """How many MTP layers a checkpoint has, and the first one's modules."""

    layers: int
    layer: str
    join: str
    token_norm: str
    state_norm: str
    norm: str

    @classmethod
    def next_n(cls, layers: int, index: int) -> "MtpNames":
        """DeepSeek's names, which number the layer after the model's own."""
        layer = f"model.layers.{index}"
        parts = (f"{layer}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))
        return cls(layers, layer, *parts)


class Decoder(Transformer[Tensor]):
    def __init__(
        self,
        weights: Weights,
        config: DecoderConfig,
        max_context: int | None,
        load_layer: Callable[[Site], DecoderLayer[Tensor]],
        *,
        body: str = "model",
        head: str = "lm_head",
        residual: PlainResidual | None = None,
        soft_cap: float = 0.0,
        mtp: MtpNames | None = None,
    ) -> None:
        """`body` is the module of the embedding, the layers and the final norm."""
        mesh, sizes = weights.mesh, (config.vocab_size, config.hidden_size)
        max_context = context_within(config.context_limit, max_context)
        self.weights = weights
        self.config = config
        self.mtp = mtp
        self._load_layer = load_layer
        self._tables: dict[object, Tensor] = {}
        # The largest tensors go first, while their unpacked copies add least to the peak of memory.
        self.embedding_name, head = vocabulary_names(weights.checkpoint, config, f"{body}.embed_tokens", head)
        tied = head == self.embedding_name
        embeds = mesh.is_first_stage or (tied and mesh.is_last_stage)
        embedding = weights.vocabulary(self.embedding_name, *sizes, needed=embeds)
        unembedding = embedding if tied else weights.vocabulary(head, *sizes, needed=mesh.is_last_stage)
        super().__init__(
            weights,
            embedding=embedding,
            head=_capped(unembedding, soft_cap) if soft_cap else unembedding,
            residual=residual
            or PlainResidual(weights, f"{body}.norm", config.hidden_size, config.rms_norm_eps),
            load_layer=lambda index: self.load_layer(f"{body}.layers.{index}", index),
            own_layers=mesh.layers(config.num_hidden_layers),
            layer_count=config.num_hidden_layers,
            max_context=max_context,
        )
        for layer, following in itertools.pairwise(self._layers.values()):
            if isinstance(following.mixer_connection, PreNorm):
                layer.feed_forward.next_norm = following.mixer_connection.norm

    def load_layer(self, name: str, index: int) -> DecoderLayer[Tensor]:
        weights = self.weights.under(name)
        site = Site(
            weights=weights, config=self.config, index=index, max_context=self.max_context, rotary=self._table
        )
        layer = self._load_layer(site)
        # An MTP layer's module may hold copies of the embedding, and only the first rank reads some MLPs.
        if index < self.layer_count and weights.mesh.tensor.rank == 0:
            weights.checkpoint.refuse_unused(weights.prefix)
        return layer

    def _table(self, config: DecoderConfig) -> Tensor:
        """Layers that turn alike share one rotary table."""
        if (key := config.rotary_key) not in self._tables:
            self._tables[key] = config.rotary_table(self.max_context).to(self.weights.ops.device)
        return self._tables[key]


def vocabulary_names(
    checkpoint: Checkpoint,
    config: DecoderConfig,
    embedding: str = "model.embed_tokens",
    head: str = "lm_head",
) -> tuple[str, str]:
    """Returns the modules of the embedding and the head. Tying never discards a stored tensor."""
    if not config.tie_word_embeddings:
        return embedding, head
    if f"{head}.weight" not in checkpoint:
        return embedding, embedding
    if f"{embedding}.weight" not in checkpoint:
        return head, head
    return embedding, embedding if checkpoint.are_equal(f"{embedding}.weight", f"{head}.weight") else head


def find_body(checkpoint: Checkpoint, *names: str) -> str:
    """The module that holds the text model, among those that writers use. The first is the published one."""
    return next((name for name in names if f"{name}.norm.weight" in checkpoint), names[0])


def _capped(head: Matrix, soft_cap: float) -> Matrix:
    if isinstance(head, VocabularyShare):
        return replace(head, own=_capped(head.own, soft_cap))
    return replace(head, soft_cap=soft_cap)
