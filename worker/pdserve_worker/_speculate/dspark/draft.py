"""A standalone DSpark draft: checked against its target, loaded, and run."""

from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_api._attention_backends import BACKENDS, select_draft_backend
from pdserve_api._errors import UserError
from pdserve_kernels._ops import Batch, Ops
from pdserve_kernels._select import load_ops
from pdserve_worker._buffers import BatchBuffers, BatchShape, SamplingBuffers
from pdserve_worker._cache.pool import Pool
from pdserve_worker._checkpoint import Checkpoint
from pdserve_worker._graphs import replayed
from pdserve_worker._models.weights import Weights
from pdserve_worker._sequence import Sequence, Span
from pdserve_worker._speculate.dspark.backbone import Backbone, attention_needs
from pdserve_worker._speculate.dspark.config import DSparkConfig, read_dspark_config, target_mismatches
from pdserve_worker._speculate.dspark.heads import Heads
from pdserve_worker._speculate.interface import Proposal, Target

_CONFIDENCE_WITHOUT_A_HEAD = 0.6


class DSparkDraft:
    def __init__(
        self, checkpoint: Checkpoint, target: Target, block_size: int, attention_backend: str = "auto"
    ) -> None:
        self.config = config = read_dspark_config(checkpoint)
        _check_fit(checkpoint, config, target, block_size)
        self.block_size = block_size
        # A shorter proposal still runs the whole block, because that is what the draft was trained on.
        self.lookahead = max(block_size, config.settings.block_size - 1)
        self.taps = config.taps
        self.fingerprint: str | None = checkpoint.fingerprint()
        self.ops = target.ops
        self.max_context = target.model.max_context
        self.attention_backend = select_draft_backend(
            attention_needs(config, target.ops.device),
            family=config.layers.model_type,
            explicit=attention_backend,
            target_backend=target.attention_backend,
        )
        self.attention_ops = _ops_of(self.attention_backend, target)

        weights, embedding = Weights(checkpoint, target.ops, target.dtype), target.model.embedding
        if weights.has("embed_tokens"):
            embedding = weights.matrix("embed_tokens", embedding.outputs, embedding.inputs)
        self.backbone = Backbone(weights, config, embedding, self.max_context, self.attention_ops)
        self.heads = Heads(weights, config, target.model.head)
        self.components = self.backbone.components

    def absorb(self, taps: list[Tensor], batch: Batch, pool: Pool) -> None:
        self.backbone.inject(taps, batch, pool)

    def proposer(self, pool: Pool, max_sequences: int) -> "DSparkProposer":
        return DSparkProposer(self, pool, max_sequences)


class Block(NamedTuple):
    """Each list has one tensor for each proposed position, with one row for each sequence."""

    tokens: list[Tensor]
    logits: list[Tensor]
    confidence_logits: list[Tensor]


class DSparkProposer:
    """Samples with the target's own noise and filters, so that the two agree as often as they can."""

    def __init__(self, draft: DSparkDraft, pool: Pool, max_sequences: int) -> None:
        settings, ops = draft.config.settings, draft.ops
        self._draft = draft
        self._pool = pool
        self._masks = [settings.mask_token_id] * (settings.block_size - 1)
        self._buffers = BatchBuffers(
            ops.device,
            rows=max_sequences * settings.block_size,
            sequences=max_sequences,
            context=draft.max_context,
            page_tokens=pool.page_tokens,
        )
        self._sampling = SamplingBuffers(ops.device, max_sequences * draft.block_size)
        # A recording holds the calls of one set of ops only.
        self._run = replayed(ops, self._compute) if draft.attention_ops is ops else self._compute

    def __call__(self, sequences: list[Sequence]) -> list[Proposal]:
        block = self.block(sequences)
        tokens = torch.stack(block.tokens, dim=1)
        if block.confidence_logits:
            confidence = torch.cat(block.confidence_logits, dim=1).sigmoid().nan_to_num()
        else:
            confidence = torch.full(tokens.shape, _CONFIDENCE_WITHOUT_A_HEAD)
        return list(map(Proposal, tokens.tolist(), confidence.tolist()))

    def block(self, sequences: list[Sequence]) -> Block:
        steps = range(self._draft.block_size)
        self._sampling.load(
            [sequence.request.sampling for _ in steps for sequence in sequences],
            [len(sequence.tokens) + step for step in steps for sequence in sequences],
        )
        spans = [
            Span(sequence.pages, len(sequence.tokens) - 1, [sequence.tokens[-1], *self._masks], 0)
            for sequence in sequences
        ]
        return Block(*self._run(self._buffers.load(spans)))

    def _compute(self, shape: BatchShape) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        draft, count, rows = self._draft, shape.sequences, len(self._masks) + 1
        hidden = draft.backbone(self._buffers.token_ids(shape), self._buffers.batch(shape), self._pool)
        base_logits = draft.heads.base_logits(hidden)
        previous = self._buffers.first_token_ids(shape)
        block = Block([], [], [])
        for step in range(draft.block_size):
            row = draft.config.first_predicting_row + step
            logits, confidence = draft.heads(hidden[row::rows], base_logits[row::rows], previous)
            sampling = self._sampling.rows(step * count, (step + 1) * count)
            previous = draft.ops.sample(logits, sampling, token_ids=draft.heads.token_ids)
            block.tokens.append(previous)
            block.logits.append(logits)
            if confidence is not None:
                block.confidence_logits.append(confidence)
        return block.tokens, block.logits, block.confidence_logits


def _check_fit(checkpoint: Checkpoint, config: DSparkConfig, target: Target, block_size: int) -> None:
    if mismatches := target_mismatches(config, target):
        named = f" ({config.target_name})" if config.target_name else ""
        raise UserError(
            f"the draft in {checkpoint.folder} was made for another model{named}: {'; '.join(mismatches)}"
        )
    if block_size > (trained := config.settings.block_size - config.first_predicting_row):
        raise UserError(
            f"speculative.blockSize is {block_size}, but the draft in {checkpoint.folder} "
            f"proposes at most {trained} tokens"
        )


def _ops_of(backend: str, target: Target) -> Ops:
    if (kernels := BACKENDS[backend].kernels) == target.ops.name:
        return target.ops
    return load_ops(kernels, target.ops.device, getattr(torch, target.dtype))
