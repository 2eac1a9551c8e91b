"""`pdserve plan` estimates the memory that a manifest needs."""

from pathlib import Path
from typing import Annotated

import typer

from pdserve_api.errors import UserError
from pdserve_cli.extras import require_worker_extra
from pdserve_cli.options import Overrides

_MAX_GPU_GIB = 4096


def plan(
    file: Annotated[Path, typer.Argument(help="A manifest, as YAML or JSON.")],
    overrides: Overrides = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(
            metavar="GIB",
            help="Each GPU's memory. A tenth is left for activations.",
            show_default="from the node selector",
        ),
    ] = None,
) -> None:
    """Size a manifest's weights and caches. Fetches only config.json.

    It warns if a rank cannot hold its weights and its cache. A warning does not change the exit code. It
    needs the worker extra.
    """
    if gpu_memory is not None and not 0 < gpu_memory <= _MAX_GPU_GIB:
        raise UserError(f"--gpu-memory is in GiB, above 0 and at most {_MAX_GPU_GIB}; it is {gpu_memory:g}")
    require_worker_extra("plan needs")
    from pdserve_cli.plan.report import report
    from pdserve_cli.plan.sizes import plan_deployment

    print(report(plan_deployment(file, overrides or [], gpu_memory)))
