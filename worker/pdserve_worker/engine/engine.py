"""Runs one step, the same for every role and device: draft, run the target, sample, accept, extend the draft.

No call waits for the device, so a step may be launched before the one before it is collected.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pdserve_api.wire import Role
from pdserve_kernels.interface import Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.mesh import ONE_RANK, Mesh
from pdserve_worker.engine.codec import Codec
from pdserve_worker.models.interface import Model
from pdserve_worker.models.vision import Vision
from pdserve_worker.runner.copies import Download
from pdserve_worker.runner.grammar import Grammars
from pdserve_worker.runner.graphs import records_torch
from pdserve_worker.runner.image_inputs import ImageInputs
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.runner.request_table import Inputs
from pdserve_worker.runner.sampler import Sampler, StepMasks
from pdserve_worker.runner.shapes import BlockShapes, Replay, Shapes
from pdserve_worker.runner.work import Work
from pdserve_worker.sequence import MAX_PROMPTS, Limits, Sequence, Step, StepResult
from pdserve_worker.speculation.interface import Draft, Proposal
from pdserve_worker.speculation.speculator import Speculator
from pdserve_worker.system.device import follow_default_stream


class _Launched(NamedTuple):
    work: Work
    entries: Tensor
    scores: list[Tensor]


class Engine:
    """Computes the work that `codec` makes of steps, on one thread. It writes their state to the pool.

    `codec`, `speculator` and `grammars` are the host's side. Only the leader's event loop uses them.
    """

    def __init__(
        self,
        model: Model,
        draft: Draft | None,
        ops: Ops,
        pool: Pool,
        max_batch_tokens: int,
        replay: Replay = "exact",
        mesh: Mesh = ONE_RANK,
        grammars: Grammars | None = None,
        *,
        role: Role = "colocated",
        is_sparse: bool = False,
        vision: Vision | None = None,
        skips: bool = True,
    ) -> None:
        """Unless it `skips`, every layer computes every row, which gives the same results."""
        self.verify_width = verify_width(draft)
        self.limits = Limits(
            tokens=min(model.max_context, pool.tokens),
            chunk_tokens=max_batch_tokens,
            running=pool.requests.units,
            lookahead=draft.lookahead if draft else 0,
        )
        # On one CPU rank a launch computes the step, so a second one in flight would only know less.
        self.overlaps = replay == "padded" or ops.device.type != "cpu" or mesh.stage.size > 1
        self.ops = ops
        self.grammars = grammars
        self.samples = mesh.is_last_stage
        self.group = mesh.data.rank
        self._pool = pool
        self._draft = draft = draft or Draft(0)
        self._launched: _Launched | None = None

        streams = 0 if role == "prefill" else self.limits.running
        # Each half of a step's budget may be exceeded to finish an image.
        most_chunk_rows = max_batch_tokens + (2 * vision.processor.whole_tokens if vision else 0)
        tails = model.tails(self.verify_width if streams else 1, draft.taps, draft.tap_rows)
        tails = mesh.world.exchange(tails, tuple[int, ...])[-1]  # the first stage chooses the shapes
        shapes = Shapes(
            chunk_tokens=0 if role == "decode" else most_chunk_rows,
            streams=streams,
            context=model.max_context,
            block_rows=self.verify_width,
            replay=replay,
            is_sparse=is_sparse,
            tails=tails if skips and (replay != "padded" or records_torch(ops)) else (),
            # A draft that extends from taps draws a token for each sequence.
            pads_sequences=not records_torch(ops) and (draft.absorber is not None or not draft.taps),
        )
        images = (
            ImageInputs(vision, model, ops, shapes, mesh.world.size // mesh.data.size) if vision else None
        )
        self.image_encoder = images.encoder if images else None
        self.runner = runner = Runner(
            model, ops, pool, shapes, taps=draft.taps, absorb=draft.absorber, images=images
        )
        samples = min(shapes.max_rows, streams * self.verify_width + MAX_PROMPTS)
        self.sampler = Sampler(ops, model.head, runner.inputs, samples, replay, mesh.tensor)
        self.blocks = blocks = BlockShapes(streams=streams, block_rows=draft.block_rows, replay=replay)
        rows = blocks.max_sequences * blocks.block_rows
        sequences = blocks.max_sequences if rows else 0
        self.draft_inputs = Inputs(
            runner.requests, rows=rows, sequences=sequences, samples=rows, recorder=runner.recorder
        )
        self.proposer = draft.proposer(pool, self.draft_inputs)
        self._extend = draft.extender(pool, runner.inputs)
        self.codec = Codec(
            runner.requests.geometry,
            shapes,
            blocks,
            mesh.data.size,
            has_axes=bool(images and images.has_axes),
        )
        self.speculator = Speculator(draft.block_size, self.limits, has_model=self.proposer is not None)

    def draft(self, work: Work, threads: int) -> Download:
        """Drafts a block for each sequence, and leaves it in the table for the next `launch`."""
        assert self.proposer is not None
        self._begin(threads)
        self.draft_inputs.load(work, sample_stride=work.shape.sequences, filler=self._draft.mask_token_id)
        tokens, confidence, _ = self.proposer(work.shape)
        slots = self.draft_inputs.buffers.batch.request_slots[: len(tokens)]
        self.runner.requests.store_drafts(slots, tokens)
        output = torch.cat([tokens, confidence.view(torch.int32)], dim=1)[: work.sequences]
        return Download([output.view(-1)], self.ops.device)

    def launch(self, work: Work, threads: int) -> None:
        """Starts the forward pass. `finish` must follow, and grammars may use the time until then."""
        self._begin(threads)
        if self.runner.images and not work.shape.rows:
            self.runner.images.load(work.images, work.shape)
            return
        self._pool.copy_slots(work.restores)
        entries, (hidden, taps) = self.runner.run(work)
        scores = []
        if self.samples:
            if self._extend is not None:
                self._extend.take(taps)
            for first, count, top in work.scored:
                rows = slice(first, first + count)
                scores += self.sampler.score(hidden[rows], self.runner.inputs.buffers.following[rows], top)
            if work.samples:
                self.sampler.take(hidden, work.samples)
        self._launched = _Launched(work, entries, scores)

    def finish(self, masks: StepMasks | None = None) -> Download:
        """Samples and accepts. Once the result is collected, the step's pages may be sent or freed."""
        if self._launched is None:  # only a tower ran
            return Download([], self.ops.device)
        (work, entries, scores), self._launched = self._launched, None
        outputs, requests = [], self.runner.requests
        if work.samples and self.samples:
            results = self.sampler.sample(work.samples, work.top, masks)
            kept = requests.ops.advance(requests.table, entries, self.runner.inputs.buffers, results[:, 0])
            outputs = [kept, results.reshape(-1)]
        if self._extend is not None:
            outputs = [each.clone() for each in outputs]  # they must outlive its graph
            self._extend(work.shape)
        self._pool.copy_slots(work.saves)
        return Download(outputs + [each.reshape(-1) for each in scores], self.ops.device)

    def step(self, step: Step, threads: int) -> StepResult:
        """Runs a step to its end, for a tool that has one rank and no event loop."""
        guessing = self.speculator.begin(step.decoding, threads)
        if guessing.drafting:
            guessing.drafted = self.propose(guessing.drafting, threads)
        step.guesses.update(self.speculator.choose(guessing))
        encoded = self.codec.encode(step)
        self.launch(encoded.works[0], threads)
        output = self.finish(self.codec.encode_masks(encoded, {})[0]).collect()
        self.speculator.learn(guessing, step, result := self.codec.decode(encoded, [output]))
        return result

    def propose(self, sequences: list[Sequence], threads: int) -> list[Proposal]:
        """Drafts and waits, for the same callers as `step`."""
        output = self.draft(self.codec.encode_draft(sequences)[0], threads).collect()
        return self.codec.decode_draft(sequences, [output], self.verify_width - 1)

    def _begin(self, threads: int) -> None:
        self.ops.set_threads(threads)
        follow_default_stream(self.ops.device)


def verify_width(draft: Draft | None) -> int:
    return 1 + (draft.block_size if draft else 0)
