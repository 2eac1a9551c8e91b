"""Asks GSM8K's questions, saves each answer as it comes, and scores them."""

import hashlib
import math
import time
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from pdserve_cli.bench.answers import FILE_NAME, Answer, Saved, Settings, open_answers
from pdserve_cli.bench.client import Outcome, Reply
from pdserve_cli.bench.counters import VllmAcceptance
from pdserve_cli.bench.gsm8k import Question, final_number
from pdserve_cli.bench.plot import Panel
from pdserve_cli.bench.report import Report, number
from pdserve_cli.bench.session import ServerLostError, Session
from pdserve_cli.bench.workloads import Figures, acceptance, in_parallel, summary


def run_gsm8k(
    session: Session,
    questions: Sequence[Question],
    folder: Path,
    *,
    streams: int,
    limit: int | None,
    resume: bool,
) -> Report:
    """A question's seed comes from its place, so neither concurrency nor a resume changes its request."""
    settings = Settings(_digest(questions), session.seed, session.body)
    total = min(limit or len(questions), len(questions))
    report, outcomes = Report(), []
    with open_answers(folder / FILE_NAME, settings, resume=resume) as (saved, add):
        answered = {index for index, answer in saved.latest.items() if answer.error is None}
        if missing := [index for index in range(total) if index not in answered]:
            session.warm_up()
        vllm, started = VllmAcceptance(session.endpoint), time.perf_counter()
        try:
            with session.stage("GSM8K", total, streams=streams, done=total - len(missing)) as client:

                def ask(index: int) -> tuple[int, Outcome]:
                    return index, client.chat(questions[index].prompt, seed=session.seed + index)

                for index, outcome in in_parallel(ask, missing, streams):
                    add(_scored(index, questions[index], outcome))
                    outcomes.append(outcome)
        except (ServerLostError, KeyboardInterrupt) as error:
            report.complete = False
            report.notes.append(f"The run is incomplete: {str(error) or 'interrupted'}. --resume goes on.")
    speed = summary(outcomes, time.perf_counter() - started)
    _describe(report, saved, total, vllm.since_start(), {"concurrency": streams} | speed)
    return report


def _digest(questions: Sequence[Question]) -> str:
    content = repr([(question.prompt, float(question.expected)) for question in questions])
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _scored(index: int, question: Question, outcome: Outcome) -> Answer:
    if not isinstance(outcome, Reply):
        return Answer(index, error=str(outcome))
    found = final_number(outcome.text)
    return Answer(
        index,
        text=outcome.text.encode(errors="replace").decode(),
        reasoning=outcome.reasoning.encode(errors="replace").decode(),
        token_ids=outcome.token_ids,
        finish=outcome.finish,
        tokens=outcome.tokens,
        number=None if found is None else str(found),
        correct=found == question.expected,
        spec_steps=outcome.spec_steps,
        spec_accepted=outcome.spec_accepted,
    )


def _describe(report: Report, saved: Saved, total: int, counted: Figures, speed: Figures) -> None:
    answers = [answer for index, answer in sorted(saved.latest.items()) if index < total]
    asked, correct = len(answers), sum(answer.correct for answer in answers)
    errors = sum(answer.error is not None for answer in answers)
    accuracy = correct / max(asked, 1)
    score: Figures = {
        "questions": total,
        "asked": asked,
        "correct": correct,
        "accuracy": accuracy,
        "accuracy_standard_error": math.sqrt(accuracy * (1 - accuracy) / max(asked, 1)),
        "errors": errors,
        "earlier_errors": sum(each.error is not None for each in saved.attempts if each.index < total)
        - errors,
        "truncations": sum(answer.finish == "length" for answer in answers),
        "tokens": sum(answer.tokens for answer in answers),
    }
    steps, accepted = sum(each.spec_steps for each in answers), sum(each.spec_accepted for each in answers)
    score |= acceptance(steps, accepted) or counted
    report.figures = {"gsm8k": score, "speed": speed}
    report.complete &= not errors
    report.rows = [
        ["GSM8K", ""],
        ["questions asked", f"{asked:,} of {total:,}"],
        ["correct", number(correct)],
        ["accuracy", f"{accuracy:.1%} ± {score['accuracy_standard_error']:.1%}"],
        ["errors", number(errors)],
        *([["errors before a resume", number(score["earlier_errors"])]] if score["earlier_errors"] else []),
        ["truncations", number(score["truncations"])],
        ["output tokens", number(score["tokens"])],
        [
            "acceptance length",
            f"{score['acceptance_length']:.3f}" if "spec_steps" in score else "not reported",
        ],
    ]
    for key, title in (("tokens_per_s", "tokens/s"), ("ttft_p50_ms", "first token p50, ms")):
        report.rows += [[title, number(speed[key])]] if speed["tokens"] else []
    right = enumerate(accumulate(int(answer.correct) for answer in answers), start=1)
    lengths = sorted(answer.tokens for answer in answers if answer.error is None)
    shares = {length: 100 * count / len(lengths) for count, length in enumerate(lengths, start=1)}
    report.panels = [
        Panel(
            "Accuracy so far, %", "questions", {"all": [(seen, 100 * hits / seen) for seen, hits in right]}
        ),
        Panel("Replies up to this length, %", "tokens", {"all": list(shares.items())}),
    ]
