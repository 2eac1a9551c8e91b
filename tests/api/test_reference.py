"""The generated reference pages say what the code says."""

import pytest

from scripts.reference import metrics
from scripts.reference.__main__ import FOLDER, PAGES


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_current(name):
    assert (FOLDER / name).read_text(encoding="utf-8") == PAGES[name](), "run `make docs`"


def test_every_note_and_role_belongs_to_a_metric():
    page = metrics.page().replace("{", "`")
    assert [name for name in metrics.NOTES | metrics.WORKER_ROLES if f"| `{name}`" not in page] == []
