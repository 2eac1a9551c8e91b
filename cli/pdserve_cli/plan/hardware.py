"""Reads a role's GPU model and memory limit from its manifest, a card's name or a profile."""

import re
from typing import NamedTuple

from pdserve_api.errors import UserError
from pdserve_api.quantities import parse_quantity
from pdserve_api.spec import Workers
from pdserve_tools.plan.profile import Profile

GIB = 2**30

# Usable memory in whole GiB, by the names in node labels. The first match counts.
_GPUS = {
    "g?b300": 268,
    "gb200": 184,
    "b200": 179,
    "h200": 140,
    "h20-3e": 140,
    "h20": 95,
    "h100-nvl": 93,
    "h[18]00": 79,
    "a[18]00.*80gb": 79,
    "a[18]00": 39,
    "l40s?": 44,
    "l4|a10g?": 22,
}


class Gpu(NamedTuple):
    name: str
    memory: int


def selected_gpu(workers: Workers) -> Gpu | None:
    section: object = workers.pod_template
    for key in ("spec", "nodeSelector"):
        section = section.get(key) if isinstance(section, dict) else None
    for key, label in section.items() if isinstance(section, dict) else ():
        if re.search("gpu|accelerator", key) and (gpu := named_gpu(str(label))):
            return gpu
    return None


def named_gpu(name: str) -> Gpu | None:
    """A MIG slice or a shared GPU has less memory than its name implies, and is not recognised."""
    name = name.lower().replace(" ", "-")
    if not re.search(r"\b(mig|shared)\b", name):
        for pattern, memory in _GPUS.items():
            if found := re.search(rf"\b({pattern})\b", name):
                return Gpu(found[0].upper(), memory * GIB)
    return None


def known_gpu(name: str, gib: float | None) -> Gpu:
    if gpu := named_gpu(name):
        return gpu
    if gib is None:
        raise UserError(f"the memory of a {name!r} is not known; give --gpu-memory")
    return Gpu(name, int(gib * GIB))


def profiled_gpu(profile: Profile) -> Gpu | None:
    return Gpu(profile.card, profile.gpu_bytes) if profile.gpu_bytes else None


def memory_limit(workers: Workers) -> int | None:
    return int(parse_quantity(workers.resources.limits.get("memory")) or 0) or None
