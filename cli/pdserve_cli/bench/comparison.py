"""Checks whether two GSM8K runs gave identical answers."""

import os
from pathlib import Path

from pdserve_cli.bench.answers import FILE_NAME, Answer, read_answers

_MAX_SHOWN = 10
_EXCERPT_CHARACTERS = 40


def compare_runs(first: Path, second: Path) -> bool:
    """Prints what differs. A question that failed, or that only one run has, counts as a difference."""
    runs = [read_answers(path / FILE_NAME if path.is_dir() else path) for path in (first, second)]
    for difference in runs[0].settings.differences(runs[1].settings):
        print(f"the settings differ: {difference}")
    ours, theirs = (run.latest for run in runs)
    indexes = sorted(ours | theirs)
    differences = [
        (index, how) for index in indexes if (how := _difference(ours.get(index), theirs.get(index)))
    ]
    for index, how in differences[:_MAX_SHOWN]:
        print(f"question {index + 1}: {how}")
    for path, answers in ((first, ours), (second, theirs)):
        print(f"{path}: {sum(answer.correct for answer in answers.values()):,} correct of {len(answers):,}")
    print(f"{len(indexes) - len(differences):,} of {len(indexes):,} answers are identical")
    return bool(indexes) and not differences


def _difference(ours: Answer | None, theirs: Answer | None) -> str | None:
    if ours is None or theirs is None:
        return f"the {'first' if ours is None else 'second'} run has not asked it"
    if ours.error or theirs.error:
        return f"it failed in the {'first' if ours.error else 'second'} run: {ours.error or theirs.error}"
    for part, one, other in (
        ("reasoning", ours.reasoning, theirs.reasoning),
        ("text", ours.text, theirs.text),
    ):
        if one != other:
            same = len(os.path.commonprefix([one, other]))  # noqa: RUF071 (texts, not paths)
            excerpts = (repr(each[same : same + _EXCERPT_CHARACTERS]) for each in (one, other))
            return f"after {same:,} characters of {part}, {' and '.join(excerpts)}"
    if (ours.tokens, ours.finish) != (theirs.tokens, theirs.finish):
        return f"{ours.tokens} tokens and {ours.finish!r}, against {theirs.tokens} and {theirs.finish!r}"
    if ours.token_ids and theirs.token_ids and ours.token_ids != theirs.token_ids:
        return "the same text, from other tokens"
    return None
