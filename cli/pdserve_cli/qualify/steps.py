"""The outcome of one step, and of them all."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

# A figure that has nothing to be held against is only measured.
Verdict = Literal["ok", "FAIL", "measured", "not run"]


class Step(NamedTuple):
    name: str
    verdict: Verdict
    detail: str

    @classmethod
    def judged(cls, name: str, passed: bool, detail: str) -> "Step":
        return cls(name, "ok" if passed else "FAIL", detail)

    def __str__(self) -> str:
        return f"{self.verdict:9}{self.name:18} {self.detail}"


def conclusion(steps: Sequence[Step]) -> tuple[str, int]:
    """Returns the closing line and the exit code."""
    titles: dict[Verdict, str] = {
        "ok": "Passed",
        "FAIL": "Failed",
        "measured": "Only measured",
        "not run": "Not run",
    }
    names = {verdict: [step.name for step in steps if step.verdict == verdict] for verdict in titles}
    line = " ".join(f"{titles[verdict]}: {', '.join(each)}." for verdict, each in names.items() if each)
    return line, 1 if names["FAIL"] else 3 if names["not run"] else 0
