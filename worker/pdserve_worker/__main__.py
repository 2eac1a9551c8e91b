"""Runs a worker: `python -m pdserve_worker`, started with a `WorkerLaunch`."""

import gc
import logging
import os

from pdserve_api.signals import exit_on_sigterm
from pdserve_worker.system import startup

if __name__ == "__main__":
    exit_on_sigterm()  # before the imports and the model, which may take minutes
    gc.disable()  # imports make many objects to walk, and little garbage

from pdserve_api.keys import Keys
from pdserve_api.launch import WorkerLaunch
from pdserve_api.process import listening_socket, run_process, termination_event
from pdserve_worker.checkpoint.compiler import share_kernels
from pdserve_worker.ranks.follower_links import RankError
from pdserve_worker.ranks.node import follow_from_node, leading, node_index
from pdserve_worker.serving.server import serve_worker
from pdserve_worker.system import heap


async def _serve(launch: WorkerLaunch, secret: Keys) -> None:
    startup.end_phase("imports")
    share_kernels()
    if node := node_index(launch):
        await follow_from_node(launch, secret, node)
        return
    listener = listening_socket(launch.listener)
    async with leading(launch, secret) as (worker, handoff, followers):
        startup.end_phase("ranks")
        heap.freeze_and_trim()
        startup.end_phase("heap")
        startup.log_phases()
        stop = termination_event()
        await serve_worker(
            worker, handoff, launch=launch, listener=listener, secret=secret, stop=stop, followers=followers
        )


def _main() -> int:
    gc.freeze()
    gc.enable()
    try:
        return run_process(WorkerLaunch, _serve)
    except RankError as error:
        logging.error("%s", error)
        return 1
    except Exception:
        logging.exception("the worker failed")
        return 1


if __name__ == "__main__":
    os._exit(_main())  # a normal exit would wait for the engine's thread, which may be what has hung
