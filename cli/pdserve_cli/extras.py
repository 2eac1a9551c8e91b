"""Checks that the worker extra is installed, and says how to get it. The base install has no torch."""

import importlib.util

from pdserve_api.errors import UserError


def missing_worker_packages(*further: str) -> list[str]:
    packages = ("torch", "cryptography", "numpy", "psutil", "safetensors", "xxhash", *further)
    return [name for name in packages if importlib.util.find_spec(name) is None]


def require_worker_extra(who_needs: str, *further: str) -> None:
    if missing := missing_worker_packages(*further):
        raise UserError(
            f"{who_needs} {', '.join(missing)}; install pdserve with its worker extra: "
            "`pip install 'WHEEL.whl[worker]'`, or in a clone `make setup` or `pip install '.[worker]'`"
        )
