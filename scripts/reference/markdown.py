"""Formats tables and pages as Markdown."""

from collections.abc import Iterable, Sequence

_NOTICE = "<!-- Generated from the code by `make docs`. Do not edit. -->"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (headings, *rows)
    )
    return "\n".join([first, "|---" * len(headings) + "|", *rest])


def document(*blocks: str) -> str:
    return "\n\n".join(block.strip() for block in (_NOTICE, *blocks)) + "\n"
