"""Runs one step, the same for every role: draft, run the target, sample, accept, extend the draft."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from pdserve_api.wire import Logprobs
from pdserve_kernels.interface import Ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.distributed.mesh import ONE_RANK, Mesh
from pdserve_worker.engine.draft_masks import DraftMasks
from pdserve_worker.models.interface import Model
from pdserve_worker.runner.grammar import Grammars
from pdserve_worker.runner.graphs import Replay, bucket
from pdserve_worker.runner.model_runner import Runner
from pdserve_worker.runner.sampler import Sampler, SampleRow, reads_draft
from pdserve_worker.sequence import MAX_PROMPTS, Decoded, Limits, Sample, Sequence, Span, Step, StepResult
from pdserve_worker.speculation.interface import (
    DeviceProposer,
    Draft,
    DraftExtend,
    Proposal,
    Proposer,
)
from pdserve_worker.speculation.ngram import NgramDraft, repeats, with_repeats
from pdserve_worker.speculation.policy import AdaptivePolicy, Policy, StaticPolicy, StepCosts
from pdserve_worker.system.device import follow_default_stream, wait_for


class Engine:
    """Computes the steps that a scheduler plans. It reads sequences, and writes their state to the pool."""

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
    ) -> None:
        self.verify_width = verify_width(draft)
        self.limits = Limits(
            tokens=min(model.max_context, pool.tokens),
            chunk_tokens=max_batch_tokens,
            running=pool.requests.units,
            lookahead=draft.lookahead if draft else 0,
        )
        self.ops = ops
        self.replay = replay
        self.policy: Policy = StaticPolicy()
        padded = bucket(self.limits.running)
        max_rows = max_batch_tokens + padded * self.verify_width
        self.runner = Runner(
            model,
            ops,
            pool,
            max_rows=max_rows,
            # A DP group pads to another's rows.
            max_sequences=2 * max(MAX_PROMPTS, padded) * min(2, mesh.data.size),
            taps=draft.taps if draft else (),
            absorb=draft.absorb if draft else None,
            replay=replay,
            verify_width=self.verify_width,
            lockstep=mesh.data,
        )
        self.sampler = Sampler(ops, model.head, max_rows)
        self.grammars = grammars
        self._mesh = mesh
        self.proposer = draft.proposer(pool, self.limits.running, replay) if draft else None
        self._pool = pool
        self._draft = draft
        self._draft_extend = draft.extender(pool, self.runner) if draft else None
        self._drafts_in_lockstep = self._draft_extend is not None and mesh.data.size > 1
        self._samples = mesh.is_last_stage
        self._free_proposer: Proposer | None = None  # stands in while the policy has drafting off

    def adapt(self, costs: Mapping[int, StepCosts]) -> None:
        """From now on, verifies only as much as pays at these costs, which are by thread count."""
        self.policy = AdaptivePolicy(costs)
        self._free_proposer = repeats(self.verify_width - 1)
        if self.proposer is not None and not isinstance(self._draft, NgramDraft):
            self.proposer = with_repeats(self.proposer, self.verify_width - 1)

    def step(self, step: Step, threads: int) -> StepResult:
        """Runs the step and waits for the device, so that the caller may then send or free its pages."""
        self.ops.set_threads(threads)
        follow_default_stream(self.ops.device)
        self._pool.copy_slots(step.restores)
        if (proposer := self._device_proposer(step)) is not None:
            result = StepResult(self._verify_on_device(step.decoding, proposer), [])
        else:
            result = self.compute(step, self._propose(step.decoding, threads))
        self._pool.copy_slots(step.saves)
        wait_for(self.ops.device)
        return result

    def compute(self, step: Step, proposals: list[list[int]]) -> StepResult:
        """Runs a step whose proposals are known."""
        verified = list(zip(step.decoding, proposals, strict=True))
        draft_masks = DraftMasks(self.grammars, verified)
        spans = [sequence.decoding_span(proposal) for sequence, proposal in verified]
        first_draws: list[SampleRow] = []
        drawn = [span.sampled for span in spans]
        for chunk in step.chunks:
            sequence, start, stop = chunk
            drawn.append(int(chunk.is_last and not sequence.emitted and self._samples))
            sampled = stop - start if sequence.scores_prompt and self._samples else drawn[-1]
            spans.append(Span(sequence.pages, start, sequence.tokens[start:stop], sampled, sequence.slot))
            first_draws += [SampleRow(sequence)] * drawn[-1]

        hidden, taps = self.runner.forward(spans, decoding=not step.chunks)
        masks = draft_masks.collect(self._mesh, self.ops.device)
        draws = [
            SampleRow(sequence, tuple(proposal[:count]), own[count - 1] if 0 < count <= len(own) else None)
            for sequence, proposal in verified
            for own in [masks.get(sequence, [])]
            for count in range(len(proposal) + 1)
        ] + first_draws
        scores: dict[int, list[Logprobs]] = {}
        if len(hidden) > len(draws):
            hidden, scores = self._score_prompts(step, hidden.split([span.sampled for span in spans]), drawn)
        samples = iter(self.sampler.sample(hidden, draws))
        by_span = [[next(samples) for _ in range(count)] for count in drawn]
        result = StepResult(
            decoded=[
                _accept(proposal, samples[: 1 + len(masks.get(sequence, proposal))])
                for (sequence, proposal), samples in zip(verified, by_span, strict=False)
            ],
            first_tokens=[first[0] if first else None for first in by_span[len(proposals) :]],
            prompt_logprobs=scores,
        )
        if self._draft_extend is not None:
            _extend_draft(self._draft_extend, step, taps, by_span, result)
        return result

    def _score_prompts(
        self, step: Step, by_span: Iterable[Tensor], drawn: list[int]
    ) -> tuple[Tensor, dict[int, list[Logprobs]]]:
        """Returns the rows that are left to sample, the last `drawn` of each span, and the scores."""
        hidden, scores = list(by_span), {}
        for index, (sequence, start, stop) in enumerate(step.chunks):
            if sequence.scores_prompt:
                rows, following = hidden[len(step.decoding) + index], sequence.tokens[start + 1 : stop + 1]
                scores[index] = self.sampler.score(rows, following, sequence.request.logprobs or 0)
        left = [rows[len(rows) - count :] for rows, count in zip(hidden, drawn, strict=True)]
        return torch.cat(left), scores

    def _propose(self, sequences: list[Sequence], threads: int) -> list[list[int]]:
        drafting = bool(sequences) and self.policy.should_draft(len(sequences), threads)
        proposer = self.proposer if drafting else self._free_proposer
        able = [sequence for sequence in sequences if sequence.remaining > 1 and self._has_room(sequence)]
        if self._drafts_in_lockstep and self.proposer is not None and not able:
            self.proposer([])  # other DP groups may need this one's experts
        if not sequences or proposer is None:
            return [[] for _ in sequences]
        drafted = dict(zip(able, proposer(able), strict=True)) if able else {}
        proposals = [
            Proposal(tokens[: sequence.remaining - 1], confidence[: sequence.remaining - 1])
            for sequence in sequences
            for tokens, confidence in [drafted.get(sequence, Proposal([], []))]
        ]
        lengths = self.policy.lengths(proposals, threads, drafted=drafting)
        return [proposal.tokens[:length] for proposal, length in zip(proposals, lengths, strict=True)]

    def _device_proposer(self, step: Step) -> DeviceProposer | None:
        """The proposer, if the host can lay this step out without seeing the drafted tokens."""
        if self.replay != "padded" or not isinstance(self.proposer, DeviceProposer):
            return None
        if step.chunks or not step.decoding:
            return None
        plain = all(self._has_room(each) and not reads_draft(each.request) for each in step.decoding)
        return self.proposer if plain and isinstance(self.policy, StaticPolicy) else None

    def _verify_on_device(self, sequences: list[Sequence], proposer: DeviceProposer) -> list[Decoded]:
        """Queues the whole step, and then copies one tensor to the host."""
        width = self.verify_width
        unknown = [0] * (width - 1)
        proposed = proposer.on_device(sequences)
        spans = [sequence.decoding_span(unknown) for sequence in sequences]
        draws = [
            SampleRow(sequence, tuple(unknown[:count])) for sequence in sequences for count in range(width)
        ]
        hidden, taps = self.runner.forward(spans, decoding=True, proposed=proposed)
        drawn = self.sampler.draw(hidden, draws)
        verdicts = self.ops.accept(proposed, drawn.tokens.view(-1, width))
        if self._draft_extend is not None:
            self._draft_extend(sequences, taps, drawn.tokens, verdicts[:, width])
        rows = verdicts.cpu().tolist()
        samples = drawn.samples(draws, [token for row in rows for token in row[:width]])
        decoded = []
        for index, (sequence, row) in enumerate(zip(sequences, rows, strict=True)):
            first, wanted = index * width, min(width, sequence.remaining) - 1
            decoded.append(Decoded(samples[first : first + min(row[width], wanted) + 1], wanted))
        return decoded

    def _has_room(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) + self.limits.lookahead <= self.limits.tokens


def verify_width(draft: Draft | None) -> int:
    return 1 + (draft.block_size if draft else 0)


def _extend_draft(
    extend: DraftExtend, step: Step, taps: list[Tensor], by_span: list[list[Sample]], result: StepResult
) -> None:
    """Gives the draft each row's next token. A verified row's is its own sample, right if it is kept."""
    following = [sample.token for samples in by_span[: len(step.decoding)] for sample in samples]
    last_kept = [len(decoded.samples) - 1 for decoded in result.decoded]
    for (sequence, start, stop), first in zip(step.chunks, result.first_tokens, strict=True):
        # On a resume nothing is sampled, and the known tokens end with the boundary token.
        following += sequence.tokens[start + 1 : stop + 1] + ([first.token] if first else [])
        last_kept.append(stop - start - 1)
    extend(step.decoding + [chunk.sequence for chunk in step.chunks], taps, following, last_kept)


def _accept(proposal: list[int], samples: list[Sample]) -> Decoded:
    """Keeps the samples up to and including the first that differs from the proposal."""
    accepted = 0
    for guess, sample in zip(proposal, samples, strict=False):
        if guess != sample.token or sample.fault:
            break
        accepted += 1
    return Decoded(samples[: accepted + 1], len(proposal))
