"""Runs a check in a process for each device, since a faulty link may crash or hang one."""

import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

import msgspec
import torch

from pdserve_tools.selftest.checks import Finding
from pdserve_worker.system.device import select_device, use_device

Check = Callable[[int, torch.device], Finding]

PATIENCE_SECONDS = 300


def on_each_rank(check: Check, device: str, ranks: int) -> Finding:
    """Returns the first failure, or else rank 0's finding."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + PATIENCE_SECONDS
    pipes = [context.Pipe(duplex=False) for _ in range(ranks)]
    processes = []
    try:
        for rank, (_, theirs) in enumerate(pipes):
            with theirs:
                (process := context.Process(target=_run, args=(check, device, rank, theirs))).start()
            processes.append(process)
        waiting, findings = {ours: rank for rank, (ours, _) in enumerate(pipes)}, {}
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            if not (ours := next((each for each in waiting if each in ready), None)):
                return Finding(False, f"ranks {[*waiting.values()]} did not end in {PATIENCE_SECONDS} s")
            rank = waiting.pop(ours)
            try:
                findings[rank] = msgspec.json.decode(ours.recv_bytes(), type=Finding)
            except EOFError:
                processes[rank].join()
                return Finding(False, f"rank {rank} ended with code {processes[rank].exitcode}")
            if not findings[rank].passed:
                return Finding(False, f"rank {rank}: {findings[rank].detail}")
        return findings[0]
    finally:
        for process in processes:
            process.kill()
            process.join()
        for ours, _ in pipes:
            ours.close()


def _run(check: Check, wanted: str, rank: int, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no second traceback
    torch.set_num_threads(1)
    try:
        use_device(device := select_device(wanted, rank))
        finding = check(rank, device)
    except Exception as error:
        finding = Finding(False, f"{type(error).__name__}: {error}")
    pipe.send_bytes(msgspec.json.encode(finding))
    if parent := multiprocessing.parent_process():
        parent.join()  # the other ranks may still need this one
