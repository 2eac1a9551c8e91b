"""Loads a standalone DSpark or DFlash draft, and checks it against its target."""

import torch

from pdserve_api.attention_backends import select_backend
from pdserve_api.errors import UserError
from pdserve_kernels.interface import Ops
from pdserve_kernels.select import load_ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.models.layers.weights import Weights
from pdserve_worker.runner.request_table import Inputs
from pdserve_worker.speculation.dspark.backbone import Backbone, attention_needs
from pdserve_worker.speculation.dspark.config import DSparkConfig
from pdserve_worker.speculation.dspark.heads import Heads
from pdserve_worker.speculation.dspark.proposer import BlockModel, DSparkProposer
from pdserve_worker.speculation.interface import Draft, Target
from pdserve_worker.speculation.standalone import check_target, load_embedding


class DSparkDraft(Draft):
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: DSparkConfig,
        target: Target,
        block_size: int,
        attention_backend: str,
    ) -> None:
        self.config = config
        _check_fit(checkpoint, config, target, block_size)
        # A shorter proposal still runs the whole block, because that is what the draft was trained on.
        super().__init__(block_size, lookahead=config.settings.block_size - 1)
        self.taps = config.taps
        self.block_rows, self.mask_token_id = config.settings.block_size, config.settings.mask_token_id
        self.ops = target.ops
        self._group = target.mesh.tensor
        self.max_context = target.model.max_context
        self.attention_backend = select_backend(
            attention_needs(config, target.ops.device), explicit=attention_backend, preferred=target.ops.name
        )
        self.attention_ops = ops_of_backend(self.attention_backend, target)

        weights = Weights(checkpoint, target.ops, target.dtype, mesh=target.mesh)
        embedding = load_embedding(weights, target.model.embedding, config.layers.hidden_size)
        self.backbone = Backbone(weights, config, embedding, self.max_context, self.attention_ops)
        self.heads = Heads(weights, config, target.model.head)
        self.components = self.backbone.components
        self.absorber = self.backbone.inject
        self.fingerprint = checkpoint.fingerprint()

    def proposer(self, pool: Pool, inputs: Inputs) -> DSparkProposer:
        model = BlockModel(
            ops=self.ops,
            group=self._group,
            backbone=self.backbone,
            heads=self.heads,
            first_predicting_row=self.config.first_predicting_row,
            proposals=self.block_size,
            can_replay=self.attention_ops is self.ops,
        )
        return DSparkProposer(model, pool, inputs)


def _check_fit(checkpoint: Checkpoint, config: DSparkConfig, target: Target, block_size: int) -> None:
    check_target(checkpoint, config.target, target)
    if block_size > (trained := config.settings.block_size - config.first_predicting_row):
        raise UserError(
            f"speculative.blockSize is {block_size}, but the draft in {checkpoint.folder} "
            f"proposes at most {trained} tokens"
        )


def ops_of_backend(backend: str, target: Target) -> Ops:
    if backend == target.ops.name:
        return target.ops
    return load_ops(backend, target.ops.device, getattr(torch, target.dtype))
