"""Reads GSM8K's questions, and finds the final number in a reply."""

import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import msgspec

from pdserve_api.errors import UserError
from pdserve_api.records import read_records

INSTRUCTION = "Solve it step by step, and give the final number as \\boxed{NUMBER}."

_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)", re.ASCII)
# LaTeX's and Unicode's ways to write what `_NUMBER` knows.
_SPELLINGS = {"{,}": ",", "\\,": ",", "\\!": "", "\\$": "$", "\N{MINUS SIGN}": "-"}
_MARKS = (re.compile(r"\\boxed\s*\{(.*)"), re.compile(r"####[ *]*(?=[-$\d])(.*)"))


class Question(NamedTuple):
    prompt: str
    expected: Decimal


class _Line(msgspec.Struct):
    question: str
    answer: str | int | float


def read_questions(path: Path) -> list[Question]:
    questions = []
    for line, record in read_records(path, _Line, '{"question": "...", "answer": "... #### 18"}'):
        final = str(record.answer).rpartition("####")[2].strip()
        if not _NUMBER.fullmatch(final):
            raise UserError(f"{path}, line {line}: the answer must be a number, or end with #### and one")
        if not record.question.strip():
            raise UserError(f"{path}, line {line}: the question is empty")
        questions.append(Question(f"{record.question.strip()}\n\n{INSTRUCTION}", _value(final)))
    if not questions:
        raise UserError(f"{path} holds no question")
    return questions


def final_number(text: str) -> Decimal | None:
    """The first number in the last \\boxed{}, or else after the last ####, or else the text's last."""
    text = text.rpartition("</think>")[2]
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    for mark in _MARKS:
        for rest in reversed(mark.findall(text.replace("\\boxed", "\n\\boxed"))):
            if number := _NUMBER.search(rest):
                return _value(number[0])
    numbers = _NUMBER.findall(text)
    return _value(numbers[-1]) if numbers else None


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", "").replace("$", ""))
