"""The docs, the dashboards and the alerts agree with the metrics that there are."""

import re

from pdserve_operator.metrics import Metrics as OperatorMetrics
from pdserve_worker.serving.metrics import Metrics as WorkerMetrics
from tests.monitoring.queries import ALERTS, ROOT, all_queries, selectors

REFERENCE = (ROOT / "docs/metrics.md").read_text()
ROLES = dict(re.findall(r"^\| `(pdserve_\w+)` \| (\w+) \|", REFERENCE, re.M))


def test_the_docs_list_every_metric_of_the_worker_and_the_operator():
    families = [*WorkerMetrics(1).registry.collect(), *OperatorMetrics(list).registry.collect()]
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    listed = re.findall(r"^\| `(\w+)` ", REFERENCE, re.M)
    assert set(listed) == {name for name in names if not name.startswith("process_")}


def test_no_query_adds_up_what_prefill_and_decode_both_count():
    shared = [
        (query, labels)
        for query in all_queries()
        for name, labels in selectors(query)
        if ROLES.get(name.removesuffix("_bucket")) == "both"
    ]
    assert shared
    for query, labels in shared:
        assert 'component="' in labels or re.search(r"by \([^)]*\b(component|pod)\b", query), query


def test_the_docs_explain_every_alert():
    explained = re.findall(r"^\| `(PDServe\w+)` \| (\w+) \|", (ROOT / "docs/monitoring.md").read_text(), re.M)
    assert dict(explained) == {name: rule["labels"]["severity"] for name, rule in ALERTS.items()}
