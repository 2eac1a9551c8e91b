"""Hashes a spec, to tell the changes that start a revision from those that replace one role's workers.

Both hashes cover what the user wrote, without defaults, and never what the operator renders. So a new
field does not change them, and a new operator does only by its wire version. Tests pin their values.
"""

import hashlib
import json

from pdserve_api.spec import ROLES, RoleName, Spec
from pdserve_api.spec_to_launch import served_name
from pdserve_operator.names import Object, container

_HASH_DIGITS = 8
# Release 0.1.0 had these defaults, so its stored hashes leave them out even where a spec spells them.
_FIRST_PAGE_SIZE, _FIRST_BATCH_TOKENS = 16, 512


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def revision_hash(spec: Spec, wire: str) -> str:
    """Hashes what workers must share to work together, and the name that they serve."""
    speculation = spec.speculation("decode")
    shared = spec.model_dump(
        exclude_defaults=True,
        include={"model", "topology", "transfer", "kv_cache", "device", "image"},
        exclude={
            "model": {
                "served_name",
                "secret_ref",
                "max_context",
                "cache",
                "s3",
                "adapters",
                "adapter_memory",
            },
            "transfer": {"devices"},
            "kv_cache": {"share_across_keys", "host_memory"},
        },
    )
    if not wire and spec.kv_cache.page_size == _FIRST_PAGE_SIZE:
        del shared["kvCache"]["pageSize"]
    block_size = speculation.block_size if speculation.method == "dspark" else None
    inputs = shared | {
        "speculation": [speculation.method, speculation.draft, block_size],
        "parallelism": [spec.workers(role).parallelism.model_dump(exclude_defaults=True) for role in ROLES],
        "roleImages": [_own_image(spec, role) for role in ROLES],
        "wire": wire and [wire, served_name(spec)],  # stored revisions of release 0.1.0 have neither
    }
    return _short_hash(inputs)


def template_hash(spec: Spec, role: RoleName, revision: str) -> str:
    """Hashes the fields that make one role's workers interchangeable."""
    own = spec.workers(role).model_dump(exclude_defaults=True, exclude={"replicas", "speculative"})
    if own.get("maxBatchTokens") == _FIRST_BATCH_TOKENS and revision == revision_hash(spec, ""):
        del own["maxBatchTokens"]
    shared = spec.model_dump(
        exclude_defaults=True,
        include={
            "model": {
                "secret_ref": True,
                "max_context": True,
                "adapter_memory": True,
                "cache": {"claim_name", "storage_class_name"},
                **({} if spec.model.cache else {"s3": True}),  # with a cache, only the Job reads the bucket
            },
            "transfer": {"devices"},
            "rollout": {"drain_seconds"},
            "image_pull_secrets": True,
            "monitoring": True,
        },
    )
    speculation = spec.speculation(role).model_dump(exclude_defaults=True)
    if tier_bytes := spec.tier_bytes(role):
        own["tier"] = tier_bytes
    if spec.topology != "split":
        own["prefill"] = spec.prefill.model_dump(exclude_defaults=True)
    return _short_hash(shared | {"revision": revision, "role": role, "own": own, "speculation": speculation})


def pinned_image(spec: Spec, role: RoleName) -> str | None:
    """None if the role takes the chart's default."""
    return _own_image(spec, role) or spec.image


def _short_hash(sections: Object) -> str:
    return digest({name: section for name, section in sections.items() if section})[:_HASH_DIGITS]


def _own_image(spec: Spec, role: RoleName) -> str | None:
    return container(spec.workers(role).pod_template or {}, "worker").get("image")
