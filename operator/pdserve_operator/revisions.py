"""Hashes a spec, to tell the changes that start a revision from those that replace one role's workers.

Both hashes cover what the user wrote, without defaults, and never what the operator renders. So neither a
new operator nor a new field changes them. Tests pin their values.
"""

import hashlib
import json

from pdserve_api.spec import ROLES, RoleName, Spec
from pdserve_operator.names import Object

_HASH_DIGITS = 8


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def revision_hash(spec: Spec) -> str:
    """Hashes the fields that workers must share to work together."""
    speculation = spec.speculation("decode")
    shared = spec.model_dump(
        exclude_defaults=True,
        include={"model", "transfer", "kv_cache", "device", "image"},
        exclude={
            "model": {"served_name", "secret_ref", "max_context"},
            "transfer": {"devices"},
            "kv_cache": {"share_across_keys"},
        },
    )
    block_size = speculation.block_size if speculation.method == "dspark" else None
    inputs = shared | {
        "speculation": [speculation.method, speculation.draft, block_size],
        "parallelism": [spec.workers(role).parallelism.model_dump(exclude_defaults=True) for role in ROLES],
        "roleImages": [_own_image(spec.workers(role).pod_template or {}) for role in ROLES],
    }
    return _short_hash(inputs)


def template_hash(spec: Spec, role: RoleName, revision: str) -> str:
    """Hashes the fields that make one role's workers interchangeable."""
    own = spec.workers(role).model_dump(exclude_defaults=True, exclude={"replicas", "speculative"})
    shared = spec.model_dump(
        exclude_defaults=True,
        include={
            "model": {"secret_ref", "max_context"},
            "transfer": {"devices"},
            "rollout": {"drain_seconds"},
            "image_pull_secrets": True,
            "monitoring": True,
        },
    )
    speculation = spec.speculation(role).model_dump(exclude_defaults=True)
    return _short_hash(shared | {"revision": revision, "role": role, "own": own, "speculation": speculation})


def _short_hash(sections: Object) -> str:
    return digest({name: section for name, section in sections.items() if section})[:_HASH_DIGITS]


def _own_image(template: Object) -> str | None:
    containers = template.get("spec", {}).get("containers", [])
    return next((each.get("image") for each in containers if each["name"] == "worker"), None)
