"""The manifest, its rules, and what pdserve's processes say to each other. Imports no torch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pdserve_api.errors import UserError
    from pdserve_api.manifest import ManifestError, admit, load_manifest
    from pdserve_api.rules import RULES, Rule, Violation
    from pdserve_api.spec import PDDeployment

__all__ = [
    "RULES",
    "ManifestError",
    "PDDeployment",
    "Rule",
    "UserError",
    "Violation",
    "admit",
    "load_manifest",
]

# Imported on first use: a worker needs the wire messages, but neither pydantic nor YAML.
_MODULES = ("errors", "spec", "rules", "manifest")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module in _MODULES:
                if value := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
                    return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
