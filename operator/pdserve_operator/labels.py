"""Chooses the labels of a PDDeployment that its children get too."""

import re

from pdserve_operator.names import Object

# With these, a tool would take a child for its own and prune it, or a controller would act on it.
_OF_TOOLS = re.compile(
    r"app\.kubernetes\.io/(instance|managed-by)"
    r"|(?!app\.kubernetes\.io/)([^/]*\.)?"
    r"(kubernetes\.io|k8s\.io|x-k8s\.io|helm\.sh|argoproj\.io|fluxcd\.io|k14s\.io|pdserve\.dev)/.*"
)


def inherited_labels(resource: Object) -> dict[str, str]:
    labels = resource["metadata"].get("labels", {})
    return {key: value for key, value in labels.items() if not _OF_TOOLS.fullmatch(key)}
