"""Decides on the host which sequences are drafted for, and what each one verifies in a step."""

from dataclasses import dataclass, field

from pdserve_worker.sequence import Guess, Limits, Sequence, Step, StepResult
from pdserve_worker.speculation.interface import Proposal
from pdserve_worker.speculation.ngram import continuation, match_lengths
from pdserve_worker.speculation.policy import AdaptivePolicy, Load

_SURE_ENOUGH = 0.7  # of a repeat's next token, to spare a draft model its pass
_SEARCHED_TOKENS = 1 << 18  # for repeats in one step, so that its time does not grow with the contexts
_LEAST_WINDOW = 1024
_JUDGED_SEQUENCES = 16  # in one step


@dataclass(slots=True)
class Guessing:
    """The state of one step's speculation."""

    load: Load
    most: dict[Sequence, int] = field(default_factory=dict)  # drafts that each may verify, if any
    repeats: dict[Sequence, Proposal] = field(default_factory=dict)
    lengths: dict[Sequence, int] = field(default_factory=dict)  # of the tokens that a repeat continues
    drafting: list[Sequence] = field(default_factory=list)  # those for which the draft model must run
    drafted: list[Proposal] | None = None  # its proposals, once the host has them


class Speculator:
    """Plans a step's guesses: `begin`, run the draft model, `choose`, and after the step `learn`.

    `choose` need not wait for the proposals. It then goes by those of earlier steps.
    """

    def __init__(self, block_size: int, limits: Limits, *, has_model: bool) -> None:
        self.policy: AdaptivePolicy | None = None  # without one, every whole proposal is verified
        self._block_size = block_size
        self._limits = limits
        self._has_model = has_model
        self._steps = 0

    def begin(self, decoding: list[Sequence], threads: int) -> Guessing:
        if not self._block_size or not decoding:
            return Guessing(Load(0, 0, threads))
        guessing = Guessing(Load(len(decoding), sum(len(each.tokens) for each in decoding), threads))
        room, lookahead = self._limits.tokens, self._limits.lookahead
        for sequence in decoding:
            steps = sequence.steps or 1
            most = min(self._block_size, sequence.remaining - steps)
            # A step in flight may keep all of its drafts, and so may this one, before one more is planned.
            if most > 0 and len(sequence.tokens) + lookahead + (steps - 1) * (2 + lookahead) <= room:
                guessing.most[sequence] = most
        drafts = self._has_model and (self.policy is None or self.policy.should_draft(guessing.load))
        if self.policy is not None or not self._has_model:  # small drafts copy poorly
            window, least = max(_LEAST_WINDOW, _SEARCHED_TOKENS // len(decoding)), 0.0
            if self.policy is not None and self._has_model and not drafts:  # a probe still judges them all
                least = self.policy.least_repeat_confidence(guessing.load)
            lengths = match_lengths(least)
            found = ((each, self.repeat(each, window, lengths)) for each in guessing.most if lengths)
            guessing.repeats = {each: repeat for each, repeat in found if repeat.tokens}
            guessing.lengths = {each: len(each.tokens) for each in guessing.repeats}
        if drafts:
            trust = self.policy.repeats.trust if self.policy else 1
            sure = {
                each
                for each, repeat in guessing.repeats.items()
                if repeat.confidence[0] * trust >= _SURE_ENOUGH
            }
            guessing.drafting = [each for each in guessing.most if each not in sure]
        return guessing

    def repeat(self, sequence: Sequence, window: int, lengths: list[int]) -> Proposal:
        """Proposes from the host's tokens on, so also for what a step in flight will have added."""
        ahead = max(0, sequence.steps - 1) * (1 + self._block_size)
        return continuation(sequence, ahead + self._block_size, window, lengths)

    def choose(self, guessing: Guessing) -> dict[Sequence, Guess]:
        repeats, most = guessing.repeats, guessing.most
        if self.policy is None or not (guessing.drafting or repeats):
            counts = {each: most[each] for each in (*guessing.drafting, *repeats)}
            repeating = set(repeats)
        else:
            counts, repeating = self._counts(guessing, self.policy)
        return {
            each: Guess(count, len(each.tokens), repeats[each].tokens if each in repeating else [])
            for each, count in counts.items()
            if count
        }

    def guessed_tokens(self, guessing: Guessing, step: Step) -> dict[Sequence, list[int]]:
        """Returns what the sequences with a grammar verify. Earlier steps must have been committed."""
        drafted = dict(zip(guessing.drafting, guessing.drafted or [], strict=True))
        return {
            each: (tokens[len(each.tokens) - start :] if tokens else drafted[each].tokens)[:count]
            for each, (count, start, tokens) in step.guesses.items()
            if each.request.grammar is not None
        }

    def learn(self, guessing: Guessing, step: Step, result: StepResult) -> None:
        """Compares proposals, verified or not, with the step's samples. Call it before they are committed."""
        if self.policy is None or not (guessing.drafting or guessing.repeats):
            return
        self._steps += 1
        stride = -(-len(step.decoding) // _JUDGED_SEQUENCES)
        judged = slice(self._steps % stride, None, stride)
        drafted = dict(zip(guessing.drafting, guessing.drafted or [], strict=True))
        for sequence, decoded in zip(step.decoding[judged], result.decoded[judged], strict=True):
            sampled = [sample.token for sample in decoded.samples]
            if proposal := drafted.get(sequence):
                self.policy.drafts.observe(proposal, sampled)
            if repeat := guessing.repeats.get(sequence):
                passed = len(sequence.tokens) - guessing.lengths[sequence]
                self.policy.repeats.observe(Proposal(repeat.tokens[passed:], repeat.confidence), sampled)

    def _counts(
        self, guessing: Guessing, policy: AdaptivePolicy
    ) -> tuple[dict[Sequence, int], set[Sequence]]:
        """Returns how many drafts each verifies, and those whose repeat promises more than their draft."""
        if guessing.drafted is None:
            chances = dict.fromkeys(guessing.drafting, policy.drafts.typical()) if guessing.drafting else {}
        else:
            found = (policy.drafts.survival(each.confidence) for each in guessing.drafted)
            chances = dict(zip(guessing.drafting, found, strict=True))
        repeating = set()
        for sequence, repeat in guessing.repeats.items():
            survival = policy.repeats.survival(repeat.confidence[: self._block_size])
            if sum(survival) > sum(chances.get(sequence, ())):
                chances[sequence] = survival
                repeating.add(sequence)
        survivals = [survival[: guessing.most[each]] for each, survival in chances.items()]
        counts = policy.lengths(survivals, guessing.load, drafted=len(guessing.drafting))
        return dict(zip(chances, counts, strict=True)), repeating
