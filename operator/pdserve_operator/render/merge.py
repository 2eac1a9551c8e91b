"""Lays a `podTemplate` over a rendered pod, much as `kubectl patch` would."""

from typing import Any

from pdserve_operator.names import Object

# Lists whose items are matched by a key. A container is merged; any other item is replaced whole.
_ITEM_KEYS = {
    "containers": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "ports": "containerPort",
    "volumeMounts": "mountPath",
    "volumes": "name",
}


def merge(base: Object, override: Object) -> Object:
    merged = dict(base)
    for field, value in override.items():
        if value is None:
            merged.pop(field, None)
        elif isinstance(value, dict) and isinstance(base.get(field), dict):
            merged[field] = merge(base[field], value)
        elif field in _ITEM_KEYS and isinstance(value, list) and isinstance(base.get(field), list):
            merged[field] = _merge_items(field, base[field], value)
        else:
            merged[field] = value
    return merged


def _merge_items(field: str, base: list[Object], overrides: list[Any]) -> list[Any]:
    """Malformed items are passed on, for the API server to name."""
    key, items = _ITEM_KEYS[field], list(base)
    keys = [item[key] for item in base]
    for item in overrides:
        if isinstance(item, dict) and item.get(key) in keys:
            index = keys.index(item[key])
            items[index] = merge(base[index], item) if field == "containers" else item
        else:
            items.append(item)
    return items
