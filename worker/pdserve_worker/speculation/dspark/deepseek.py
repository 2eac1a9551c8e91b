"""The DSpark draft inside a DeepSeek checkpoint: window-only layers of the target's own kind."""

from dataclasses import replace

from torch import Tensor

from pdserve_api.attention_backends import Capability, device_capability, select_backend
from pdserve_api.errors import UserError
from pdserve_kernels.interface import Batch, Matrix
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.ops import logits_of_own_rows
from pdserve_worker.models.deepseek.attention import Attention
from pdserve_worker.models.deepseek.config import DeepSeekConfig
from pdserve_worker.models.deepseek.model import DeepSeek, load_layer
from pdserve_worker.models.deepseek.residual import StreamResidual
from pdserve_worker.models.layers.context import ForwardContext
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.runner.request_table import Inputs
from pdserve_worker.speculation.dspark.draft import ops_of_backend
from pdserve_worker.speculation.dspark.proposer import BlockModel, DSparkProposer
from pdserve_worker.speculation.interface import Draft, Target

_ATTENTION_NEEDS = frozenset[Capability](["sparse", "sliding window", "non-causal block"])


class DeepSeekDraft(Draft):
    def __init__(
        self, model: DeepSeek, target: Target, block_size: int, attention_backend: str = "auto"
    ) -> None:
        config, hidden = model.shared.config, model.hidden_size
        _check_fit(target, config, block_size)
        super().__init__(block_size, lookahead=config.dspark_block_size - 1)
        # V4 names the layers whose output it taps, and V4.1 those whose input it taps.
        self.taps = tuple(layer + (not config.is_v41) for layer in config.dspark_target_layer_ids)
        self.fingerprint = target.checkpoint.fingerprint()
        self.attention_backend = select_backend(
            _ATTENTION_NEEDS | {device_capability(target.ops.device.type)},
            explicit=attention_backend,
            preferred=target.ops.name,
        )
        attention_ops = ops_of_backend(self.attention_backend, target)
        self._can_replay = attention_ops is target.ops
        self.block_rows, self.mask_token_id = config.dspark_block_size, config.dspark_noise_token_id
        self.absorber = self._absorb
        self._ops = target.ops
        self._group = target.mesh.tensor
        self._model = model
        shared = replace(model.shared, attention=attention_ops.sparse_attention)

        weights = Weights(target.checkpoint, target.ops, target.dtype, mesh=target.mesh)
        plans = config.draft_plans()
        stages = [weights.under(f"mtp.{plan.index}") for plan in plans]
        self._fuse = stages[0].matrix("main_proj", hidden, len(self.taps) * hidden, quantisable=True)
        self._context_norm = stages[0].norm("main_norm", hidden, config.rms_norm_eps)
        self._layers = [load_layer(stages[plan.index], shared, plan) for plan in plans]
        self._residual = StreamResidual(stages[-1], config, norm=None)
        self._heads = _Heads(stages[-1], config, model.head)
        self.components = tuple(each for layer in self._layers for each in layer.components)
        self.tap_rows = max(ring.ring_rows for ring in self.components)

    def _absorb(self, taps: list[Tensor], batch: Batch, pool: Pool) -> None:
        ops, context = self._ops, ForwardContext(batch, pool)
        fused = ops.rms_norm(ops.linear(ops.concat(taps), self._fuse), self._context_norm)
        for layer in self._layers:
            assert isinstance(layer.mixer, Attention)
            layer.mixer.store(fused, context)

    def proposer(self, pool: Pool, inputs: Inputs) -> DSparkProposer:
        model = BlockModel(
            ops=self._ops,
            group=self._group,
            backbone=self._backbone,
            heads=self._heads,
            proposals=self.block_size,
            can_replay=self._can_replay,
        )
        return DSparkProposer(model, pool, inputs)

    def _backbone(self, token_ids: Tensor, batch: Batch, pool: Pool) -> Tensor:
        context = ForwardContext(batch, pool, token_ids)
        state = self._residual.start(self._ops.embed(token_ids, self._model.embedding))
        for layer in self._layers:
            state = layer(state, context)
        return self._residual.finish(state)


class _Heads:
    """Computes logits and confidences. It holds the final norm, whose input the confidence head reads."""

    token_ids: Tensor | None = None

    def __init__(self, weights: Weights, config: DeepSeekConfig, head: Matrix) -> None:
        markov_rank, markov = config.dspark_markov_rank, weights.under("markov_head")
        # Each family has its own spelling, but conversions mix them up.
        is_short = markov.has("embed") or (config.is_v41 and not markov.has("markov_w1"))
        names = ("embed", "head") if is_short else ("markov_w1", "markov_w2")
        self._ops = weights.ops
        self._group = weights.mesh.tensor
        self._head = head
        self._norm = weights.norm("norm", config.hidden_size, config.rms_norm_eps)
        self._markov_in, self._markov_out = (
            markov.matrix(name, config.vocab_size, markov_rank) for name in names
        )
        self._confidence = weights.matrix("confidence_head.proj", 1, config.hidden_size + markov_rank)

    def base_logits(self, hidden: Tensor) -> Tensor:
        return logits_of_own_rows(self._ops, self._group, self._ops.rms_norm(hidden, self._norm), self._head)

    def __call__(self, hidden: Tensor, base_logits: Tensor, previous: Tensor) -> tuple[Tensor, list[Tensor]]:
        embedded = self._ops.embed(previous, self._markov_in)
        return self._ops.logits(embedded, self._markov_out, residual=base_logits), [hidden, embedded]

    def confidence(self, features: Tensor) -> Tensor:
        return self._ops.logits(features, self._confidence)


def _check_fit(target: Target, config: DeepSeekConfig, block_size: int) -> None:
    folder = target.checkpoint.folder
    if not config.draft_plans():
        raise UserError(
            f"{folder} holds no DSpark draft: its config.json lacks dspark_block_size, "
            "dspark_target_layer_ids or draft layers. Use a checkpoint that has one, or method: ngram"
        )
    if block_size > config.dspark_block_size:
        raise UserError(
            f"speculative.blockSize is {block_size}, but the draft in {folder} "
            f"proposes at most {config.dspark_block_size} tokens"
        )
