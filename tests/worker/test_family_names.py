"""State describes itself, so whatever schedules, stores or moves it knows no model family."""

import re
from pathlib import Path

import pytest

from pdserve_api.families import FAMILIES

ROOT = Path(__file__).parents[2]
STEMS = {re.match("[a-z]+", name)[0] for name in FAMILIES} | {"mla", "kda", "dsa"}
NAMES = re.compile(rf"(?<![a-z])({'|'.join(STEMS)})(?![a-z])", re.IGNORECASE)


@pytest.mark.parametrize(
    "pattern",
    [
        *(
            f"worker/*/{package}/*.py"
            for package in ("scheduling", "serving", "cache", "transfer", "ranks", "distributed")
        ),
        "worker/*/engine/engine.py",
        "api/*/layout.py",
    ],
)
def test_no_family_is_named(pattern):
    found = {path.name: NAMES.findall(path.read_text()) for path in ROOT.glob(pattern)}
    assert found
    assert not any(found.values()), found


def test_the_search_finds_every_family():
    assert all(NAMES.search(f"if architecture == {name!r}:") for name in FAMILIES)
