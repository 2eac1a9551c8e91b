"""The dashboards, the alerts and their guide agree with the metrics."""

import re

from scripts.reference.metrics import WORKER_ROLES
from tests.monitoring.queries import ALERTS, ROOT, all_queries, selectors


def test_no_query_adds_up_what_prefill_and_decode_both_count():
    shared = [
        (query, labels)
        for query in all_queries()
        for name, labels in selectors(query)
        if WORKER_ROLES.get(name.removesuffix("_bucket")) == "both"
    ]
    assert shared
    for query, labels in shared:
        assert 'component="' in labels or re.search(r"by \([^)]*\b(component|pod)\b", query), query


def test_the_docs_explain_every_alert():
    explained = re.findall(
        r"^\| `(PDServe\w+)` \| (\w+) \|", (ROOT / "docs/guides/monitoring.md").read_text(), re.M
    )
    assert dict(explained) == {name: rule["labels"]["severity"] for name, rule in ALERTS.items()}
