"""`pdserve selftest` checks this machine's kernels and KV transfer."""

from typing import Annotated, Literal

from typer import Option

from pdserve_api.errors import UserError
from pdserve_cli.extras import require_worker_extra


def selftest(
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Option(help="As in a manifest: auto takes a GPU if there is one.")
    ] = "auto",
    protocol: Annotated[Literal["tcp", "rdma"], Option(help="The loopback transfer's protocol.")] = "tcp",
    backend: Annotated[
        Literal["mooncake", "nixl"], Option(help="The library that makes that transfer.")
    ] = "mooncake",
) -> None:
    """Check kernels, graph replay and a loopback transfer."""
    require_worker_extra("selftest needs")
    from pdserve_tools.selftest import SelfTest

    test, failed = SelfTest(device, backend, protocol), []
    print(test, flush=True)
    for name, (passed, detail) in test.run():
        print(f"{'ok' if passed else 'FAIL':4} {name:20} {detail}", flush=True)
        failed += [name] * (not passed)
    if failed:
        raise UserError(f"these checks failed: {', '.join(failed)}")
    print("All checks passed.")
