"""Nested JSON schemas for benchmarks of constrained replies. Each number gives another."""

from typing import Any

SCHEMAS = 32
WORDS = ["river", "stone", "lamp", "orchard", "signal", "harbour", "winter", "ladder"]

_ENDLESS_ITEMS, _LONGEST_STRING = 64, 40


def nested_schema(number: int, *, for_random_weights: bool = False) -> dict[str, Any]:
    """A random model would never close a string, and might end early. So it gets bounds for both."""
    string = {"type": "string"} | ({"maxLength": _LONGEST_STRING} if for_random_weights else {})
    place = _closed(city=string, floor={"type": "integer"}, kind={"enum": WORDS[: 2 + number % 6]})
    item = _closed(**{f"name_{number}": string, "place": place, "done": {"type": "boolean"}})
    items = {"type": "array", "items": item} | ({"minItems": _ENDLESS_ITEMS} if for_random_weights else {})
    return _closed(**{f"items_{number}": items})


def _closed(**properties: object) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
