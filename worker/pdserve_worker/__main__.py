"""`python -m pdserve_worker`, started with a `WorkerLaunch`."""

import ctypes
import gc
import logging
import os

from pdserve_api._launch import WorkerLaunch
from pdserve_api._process import listening_socket, run_process, termination_event
from pdserve_worker._serving.server import serve_worker
from pdserve_worker._transfer import load_transport, try_transport
from pdserve_worker._worker import load_worker


async def _serve(launch: WorkerLaunch, secret: str) -> None:
    listener = listening_socket(launch.listener)
    transport = None
    if launch.role != "colocated":
        transport = load_transport(launch.transfer_backend, launch.transfer_protocol, launch.listener.host)
    worker = load_worker(launch)
    if transport is not None:
        try_transport(transport, worker.pool.memory)
    _settle_memory()
    await serve_worker(
        worker, transport, launch=launch, listener=listener, secret=secret, stop=termination_event()
    )


def _settle_memory() -> None:
    """Gives back what loading used, and keeps the collector from walking torch's modules mid-stream."""
    gc.collect()
    gc.freeze()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _main() -> int:
    try:
        return run_process(WorkerLaunch, _serve)
    except Exception:
        logging.exception("the worker failed")
        return 1


if __name__ == "__main__":
    os._exit(_main())  # a normal exit would wait for the engine's thread, which may be what has hung
