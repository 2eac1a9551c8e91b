"""Renders a container's requests and limits."""

import math
from fractions import Fraction

from pdserve_api.quantities import parse_quantity
from pdserve_api.spec import GPU_RESOURCE, Resources, RoleName, Spec
from pdserve_operator.names import Object


def worker_resources(spec: Spec, pool: RoleName) -> Object:
    parts = [_of_role(spec, role) for role in spec.replica_roles(pool)]
    if len(parts) == 1:
        return parts[0]
    limits = [each.get("limits", {}) for each in parts]
    # Kubernetes takes a missing request from the limit.
    requests = [each.get("limits", {}) | each.get("requests", {}) for each in parts]
    return _sections(_total(requests), _total(limits))


def container_resources(given: Resources, default_limits: Object) -> Object:
    requests, limits = (
        {name: str(amount).removesuffix(".0") for name, amount in section.items()}
        for section in (given.requests, given.limits)
    )
    # Kubernetes wants a limit for every extended resource, such as a GPU or an RDMA device.
    limits = default_limits | {name: amount for name, amount in requests.items() if "/" in name} | limits
    return _sections(requests, limits)


def _of_role(spec: Spec, role: RoleName) -> Object:
    workers = spec.workers(role)
    gpus = {GPU_RESOURCE: str(workers.parallelism.ranks // workers.nodes)} if spec.device == "cuda" else {}
    return container_resources(workers.resources, gpus)


def _sections(requests: Object, limits: Object) -> Object:
    return {name: section for name, section in (("requests", requests), ("limits", limits)) if section}


def _total(sections: list[Object]) -> Object:
    return {
        name: _quantity(Fraction(sum(parse_quantity(each.get(name)) or 0 for each in sections)))
        for section in sections
        for name in section
    }


def _quantity(amount: Fraction) -> str:
    if amount.denominator > 1:
        return f"{math.ceil(1000 * amount)}m"
    return f"{amount // 2**20}Mi" if amount and not amount % 2**20 else str(amount)
