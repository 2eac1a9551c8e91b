"""Checks that the worker extra is installed, and says how to get it. The base install has no torch."""

import importlib.util

from pdserve_api.errors import UserError


def require_worker_extra(who_needs: str, *further: str) -> None:
    packages = ("torch", "numpy", "psutil", "safetensors", "xxhash", *further)
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"{who_needs} {', '.join(missing)}; in pdserve's source folder, run `make run` "
            "or `pip install '.[worker]'`"
        )
