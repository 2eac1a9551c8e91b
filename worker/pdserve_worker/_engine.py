"""One step of computation, the same for every role: draft, run the target, sample, accept."""

from pdserve_kernels._ops import Ops
from pdserve_worker._cache.pool import Pool
from pdserve_worker._models.interface import Model
from pdserve_worker._runner import Runner
from pdserve_worker._sampler import Draw, Sampler
from pdserve_worker._sequence import MAX_SEQUENCES, Decoded, Limits, Sample, Sequence, Span, Step, StepResult
from pdserve_worker._speculate.interface import Draft, Proposal, Proposer
from pdserve_worker._speculate.policy import Policy, StaticPolicy


class Engine:
    """It reads sequences and writes their pages. What a step's result means is the schedulers' affair."""

    def __init__(
        self, model: Model, draft: Draft | None, ops: Ops, pool: Pool, max_batch_tokens: int
    ) -> None:
        self.verify_width = 1 + (draft.block_size if draft else 0)
        self.limits = Limits(
            tokens=min(model.max_context, pool.tokens),
            chunk_tokens=max_batch_tokens,
            running=max(1, min(MAX_SEQUENCES, max_batch_tokens // self.verify_width)),
            lookahead=draft.lookahead if draft else 0,
        )
        self.ops = ops
        self.policy: Policy = StaticPolicy()
        self.runner = Runner(
            model,
            ops,
            pool,
            max_rows=max_batch_tokens + self.limits.running * self.verify_width,
            max_sequences=2 * MAX_SEQUENCES,
            taps=draft.taps if draft else (),
            absorb=draft.absorb if draft else None,
        )
        self.sampler = Sampler(ops, model.head)
        self.proposer = draft.proposer(pool, self.limits.running) if draft else None
        self.free_proposer: Proposer | None = None  # stands in while the policy has drafting off

    def step(self, step: Step, threads: int) -> StepResult:
        self.ops.set_threads(threads)
        proposals = self._propose(step.decoding, threads)
        spans: list[Span] = []
        draws: list[Draw] = []
        for sequence, proposal in zip(step.decoding, proposals, strict=True):
            tokens = [sequence.tokens[-1], *proposal]
            spans.append(Span(sequence.pages, len(sequence.tokens) - 1, tokens, len(tokens)))
            draws += [Draw(sequence, tuple(proposal[:count])) for count in range(len(tokens))]
        for chunk in step.chunks:
            sequence, start, stop = chunk
            samples_first_token = chunk.is_last and not sequence.emitted
            spans.append(Span(sequence.pages, start, sequence.tokens[start:stop], int(samples_first_token)))
            if samples_first_token:
                draws.append(Draw(sequence))

        samples = iter(self.sampler.sample(self.runner.forward(spans).hidden, draws))
        by_span = [[next(samples) for _ in range(span.sampled)] for span in spans]
        return StepResult(
            decoded=list(map(_accept, proposals, by_span)),
            first_tokens=[first[0] if first else None for first in by_span[len(proposals) :]],
        )

    def _propose(self, sequences: list[Sequence], threads: int) -> list[list[int]]:
        drafting = bool(sequences) and self.policy.should_draft(len(sequences), threads)
        proposer = self.proposer if drafting else self.free_proposer
        if not sequences or proposer is None:
            return [[] for _ in sequences]
        room = self.limits.tokens - self.limits.lookahead
        able = [sequence for sequence in sequences if sequence.remaining > 1 and len(sequence.tokens) <= room]
        drafted = dict(zip(able, proposer(able), strict=True)) if able else {}
        proposals = [
            Proposal(tokens[: sequence.remaining - 1], confidence[: sequence.remaining - 1])
            for sequence in sequences
            for tokens, confidence in [drafted.get(sequence, Proposal([], []))]
        ]
        lengths = self.policy.lengths(proposals, threads, drafted=drafting)
        return [proposal.tokens[:length] for proposal, length in zip(proposals, lengths, strict=True)]


def _accept(proposal: list[int], samples: list[Sample]) -> Decoded:
    """A sample counts only if the rows before it were fed the target's own tokens."""
    accepted = 0
    while accepted < len(proposal) and proposal[accepted] == samples[accepted].token:
        accepted += 1
    return Decoded(samples[: accepted + 1], len(proposal))
