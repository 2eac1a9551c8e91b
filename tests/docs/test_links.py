"""Every relative link, anchor and repository path in the Markdown files exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
FOLDERS = "api|benchmarks|charts|cli|crds|docs|examples|kernels|operator|router|scripts|tests|tools|worker"
REPOSITORY_PATH = re.compile(rf"(?<![\w/.-])(?:{FOLDERS})/[\w./-]*[\w/]")


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Names the headings as GitHub does."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_references(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    paths = REPOSITORY_PATH.findall(re.sub(r"\]\([^)]*\)", "]", page.read_text()))
    return broken + [path for path in paths if not (ROOT / path).exists()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_what_a_page_refers_to_exists(page):
    assert broken_references(page) == []


def test_each_kind_of_broken_reference_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `good` one\n[a](#a-good-one) [b](page.md#gone) [c](gone.md) `tests/docs` `tests/gone.py`\n"
    )
    assert broken_references(page) == ["page.md#gone", "gone.md", "tests/gone.py"]
