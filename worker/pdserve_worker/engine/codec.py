"""Translates between the scheduler's steps and the ranks' work. It runs on the leader's event loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pdserve_kernels.interface.requests import NO_MASK, VOID
from pdserve_worker.runner.image_work import image_works
from pdserve_worker.runner.sampler import TOPS, StepMasks, mask_words, read_logprobs, result_width
from pdserve_worker.runner.shapes import BlockShapes, Shape, Shapes
from pdserve_worker.runner.work import Geometry, Work, WorkBuilder
from pdserve_worker.sequence import Decoded, Guess, Sample, Sequence, Step, StepResult
from pdserve_worker.speculation.interface import Proposal


@dataclass(slots=True)
class Share:
    """One data-parallel group's part of a step, with what reading its results takes."""

    step: Step
    builder: WorkBuilder
    samples: list[int] = field(default_factory=list)  # of each sequence
    tops: set[int] = field(default_factory=set)  # the alternatives that any of them wants
    scored: list[tuple[int, int, int]] = field(default_factory=list)
    constrained: list[tuple[Sequence, int, int]] = field(default_factory=list)  # first sample, and how many
    faults: dict[Sequence, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Encoded:
    """A step as work, with an item for each data-parallel group."""

    step: Step
    works: list[Work]
    shares: list[Share]

    def constrained_decoding(self) -> list[Sequence]:
        """Returns those whose masks depend on earlier steps. A first token's mask is known from the start."""
        return [each for share in self.shares for each, _, _ in share.constrained if each.steps]


class Codec:
    """Encodes steps and drafts, and decodes their results. The ranks must run works in this order."""

    def __init__(
        self, geometry: Geometry, shapes: Shapes, blocks: BlockShapes, groups: int, *, has_axes: bool = False
    ) -> None:
        self.adapter_slots: dict[str, int] = {}  # of those that every rank has loaded, by fingerprint
        self._has_axes = has_axes
        self._geometry = geometry
        self._shapes = shapes
        self._blocks = blocks
        self._sent: list[dict[int, tuple[list[int], int]]] = [{} for _ in range(groups)]

    def encode_draft(self, sequences: list[Sequence]) -> list[Work]:
        builders = list(map(self._builder, self._sent))
        blocks = dict.fromkeys(sequences, Guess(self._blocks.block_rows - 1))
        for group, builder in enumerate(builders):
            builder.add_decoding([each for each in sequences if each.group == group], blocks)
        shape = self._blocks.fit(max(builder.sequences for builder in builders))
        return [builder.finish(shape, in_blocks=True) for builder in builders]

    def decode_draft(self, sequences: list[Sequence], outputs: list[bytes], block: int) -> list[Proposal]:
        by_group = []
        for output in outputs:
            tokens, chances = np.frombuffer(output, np.int32).reshape(-1, 2, block).swapaxes(0, 1)
            by_group.append(map(Proposal, tokens.tolist(), np.fmax(chances.view(np.float32), 0).tolist()))
        return [next(by_group[sequence.group]) for sequence in sequences]

    def encode(self, step: Step) -> Encoded:
        parts = [step] if len(self._sent) == 1 else map(step.of_group, range(len(self._sent)))
        shares = [self._share(part, sent) for part, sent in zip(parts, self._sent, strict=True)]
        needs = [share.builder.need for share in shares]
        has_images = any(chunk.sequence.request.images for chunk in step.chunks)
        shape = (
            self._shapes.fit(needs, has_images=has_images) if step.decoding or step.chunks else Shape(0, 0, 0)
        )
        if self.adapter_slots and step.has_adapters:
            shape = shape._replace(has_adapters=True)
        works = [share.builder.finish(shape) for share in shares]
        for work, share in zip(works, shares, strict=True):
            work.cleared = [chunk.sequence.slot for chunk in share.step.chunks if chunk.start == 0]
            work.restores, work.saves, work.scored = share.step.restores, share.step.saves, share.scored
            work.top = self._top(max(share.tops)) if share.tops else None
        if images := image_works([share.step for share in shares], shape.rows, has_axes=self._has_axes):
            for work, own in zip(works, images, strict=True):
                work.images = own
        return Encoded(step, works, shares)

    def encode_masks(
        self, encoded: Encoded, drafted: Mapping[Sequence, list[bytes]]
    ) -> list[StepMasks | None]:
        """Takes each sequence's own mask, and those after its drafts. A row that has none is void."""
        return [
            self._masks(share, work.samples, drafted) if share.constrained else None
            for share, work in zip(encoded.shares, encoded.works, strict=True)
        ]

    def decode(self, encoded: Encoded, outputs: list[bytes]) -> StepResult:
        """Also stores the scores of prompts in their sequences. Earlier steps must have been committed."""
        results = list(map(_decode, encoded.shares, encoded.works, outputs))
        return results[0] if len(results) == 1 else encoded.step.merge(results)

    def _share(self, step: Step, sent: dict[int, tuple[list[int], int]]) -> Share:
        share = Share(step, builder := self._builder(sent))
        builder.add_decoding(step.decoding, step.guesses)
        for chunk in step.chunks:
            sequence, start, stop = chunk
            given = sequence.tokens[start : stop + 1]  # scores and MTP read one token further
            if sequence.scores_prompt:
                builder.reads_all_rows = True
                share.scored.append((builder.rows, len(given) - 1, self._top(sequence.request.logprobs or 0)))
            samples = int(chunk.is_last and not sequence.emitted)
            builder.update(sequence)
            builder.add(sequence.slot, stop - start, samples, start, start, given)
        _note_samples(share)
        return share

    def _builder(self, sent: dict[int, tuple[list[int], int]]) -> WorkBuilder:
        return WorkBuilder(self._geometry, sent, self.adapter_slots)

    def _top(self, wanted: int) -> int:
        return min(next((top for top in TOPS if top >= wanted), wanted), self._geometry.vocab_size)

    def _masks(self, share: Share, samples: int, drafted: Mapping[Sequence, list[bytes]]) -> StepMasks:
        rows, size = [NO_MASK] * samples, 4 * mask_words(self._geometry.vocab_size)
        masks: list[bytes] = []
        for sequence, first, count in share.constrained:
            rows[first : first + count] = [VOID] * count
            if not sequence.has_mask or (mask := sequence.mask) is None:
                continue
            if mask.fault:
                share.faults[sequence] = mask.fault
                continue
            for index, bits in enumerate([mask.bits, *drafted.get(sequence, ())][:count]):
                bits = bits[:size].ljust(size, b"\0")
                is_early = sequence.emitted + index < sequence.request.min_tokens
                rows[first + index] = len(masks)
                masks.append(_without(bits, sequence.request.stop_token_ids) if is_early else bits)
        return StepMasks(np.array(rows, np.int32).tobytes(), b"".join(masks))


def _note_samples(share: Share) -> None:
    """Call it before the builder pads."""
    share.samples, first = share.builder.sample_counts, 0
    for sequence, count in zip(share.step.sequences, share.samples, strict=True):
        request = sequence.request
        if request.logprobs is not None and count:
            share.tops.add(request.logprobs)
        if request.grammar is not None and count:
            share.constrained.append((sequence, first, count))
        first += count


def _without(bits: bytes, stop_ids: list[int]) -> bytes:
    """Takes the stop tokens out of a mask, unless the grammar has finished and allows nothing else."""
    going_on = bytearray(bits)
    for token in stop_ids:
        if 0 <= token < 8 * len(bits):
            going_on[token // 8] &= ~(1 << token % 8)
    return bits if going_on == bytes(len(bits)) else bytes(going_on)


def _decode(share: Share, work: Work, output: bytes) -> StepResult:
    """An output has how many samples each sequence keeps and their results, if any, and then the scores."""
    step, values = share.step, np.frombuffer(output, np.int32)
    counts, width = work.sequences * bool(work.samples), result_width(work.top)
    results = values[counts : (end := counts + work.samples * width)].reshape(-1, width)
    tokens, first, by_sequence = results[:, 0].tolist(), 0, []
    if len(tokens) == len(step.decoding) and not (step.chunks or share.tops or share.constrained):
        return StepResult([Decoded([Sample(token)], 0) for token in tokens], [])  # most steps
    kept_counts = values[:counts].tolist() or share.samples
    for sequence, count, kept in zip(step.sequences, share.samples, kept_counts, strict=True):
        if (wanted := sequence.request.logprobs) is not None and kept:
            logprobs = read_logprobs(results[first : first + kept], wanted)
            by_sequence.append(list(map(Sample, tokens[first : first + kept], logprobs)))
        elif kept == 1:
            by_sequence.append([Sample(tokens[first])])
        elif sequence in share.faults:
            by_sequence.append([Sample(0, None, share.faults[sequence])])
        else:
            by_sequence.append(list(map(Sample, tokens[first : first + kept])))
        first += count
    scoring = [chunk for chunk in step.chunks if chunk.sequence.scores_prompt]
    for (sequence, start, _), (_, count, top) in zip(scoring, work.scored, strict=True):
        scores = values[end : (end := end + count * result_width(top))].reshape(count, result_width(top))
        sequence.prompt_logprobs[start:] = read_logprobs(scores, sequence.request.logprobs or 0)
    decoded = [
        Decoded(samples, max(0, min(count, sequence.remaining) - 1) if count > 1 else 0)
        for sequence, count, samples in zip(step.decoding, share.samples, by_sequence, strict=False)
    ]
    return StepResult(decoded, [each[0] if each else None for each in by_sequence[len(decoded) :]])
