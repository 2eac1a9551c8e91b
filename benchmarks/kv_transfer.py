"""Measures how fast KV moves between two processes' pools, in each way, and checks every byte.

The pages are those of Llama-3.1-8B. A handoff goes in four writes, and no two pages are neighbours on both
sides. With `heads`, each page is cut as between two degrees of TP.
"""

import argparse
import contextlib
import multiprocessing
import time
from multiprocessing.connection import Connection
from statistics import median

import numpy as np
import torch
from torch import Tensor

from pdserve_api.layout import Component, StateLayout
from pdserve_worker.system.cores import usable_cores
from pdserve_worker.system.device import select_device, wait_for
from pdserve_worker.transfer import BACKENDS, load_transport
from pdserve_worker.transfer.handoff import Handoff, lanes_for
from pdserve_worker.transfer.interface import Pieces
from pdserve_worker.transfer.staging import MOST_LANES

_PAGE_BYTES, _HEAD_BYTES, _WRITES = 8 << 20, 16 << 10, 4
_SHAPES = {"pages": _PAGE_BYTES, "heads": _HEAD_BYTES}
_LAYOUT = StateLayout(
    page_size=1, components=(Component(name="keys", layer=0, width=4, row_format="float32"),)
)


def _content(size: int, device: torch.device) -> Tensor:
    return torch.arange(size // 4, dtype=torch.int32, device=device).view(torch.uint8)


def _reversed(size: int, length: int) -> Pieces:
    starts = np.arange(0, size, length)
    return np.stack([starts, starts[::-1], np.full_like(starts, length)], axis=1)


def _handoff(way: str, pool: Tensor, lanes: int) -> Handoff:
    transport = load_transport(way.replace("pull", "mooncake"), "tcp", "127.0.0.1")
    handoff = Handoff(transport, pool, _LAYOUT, lanes, "pull" if way == "pull" else "backend")
    handoff.check()
    return handoff


def _receive(pipe: Connection, options: argparse.Namespace, runs: list[tuple[str, int]]) -> None:
    torch.set_num_threads(1)
    expected = _content(options.mib << 20, device := select_device(options.device))
    pool = torch.zeros_like(expected)
    for way, lanes in runs:
        handoff = _handoff(way, pool, lanes)
        with contextlib.closing(handoff.inlet([pipe.recv()])) as inlet:
            pipe.send(inlet.entrance.encode())
            while length := pipe.recv():
                is_right = torch.equal(pool.view(-1, length).flip(0), expected.view(-1, length))
                pool.zero_()
                wait_for(device)
                pipe.send(is_right)


def _send(pipe: Connection, handoff: Handoff, size: int, rounds: int) -> list[str]:
    pipe.send(handoff.outbox())
    cells = []
    with contextlib.closing(handoff.outlet(0, [pipe.recv()])) as outlet:
        for length in _SHAPES.values():
            seconds = []
            for _ in range(1 + rounds):
                writes, started = np.array_split(_reversed(size, length), _WRITES), time.perf_counter()
                for pieces in writes:
                    outlet.write([(0, pieces)])
                seconds.append(time.perf_counter() - started)
            pipe.send(length)
            if not pipe.recv():
                raise SystemExit("error: wrong bytes arrived")
            cells.append(f"{size / median(seconds[1:]) / 1e9:.2f}")
        pipe.send(0)
    return cells


def _main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kv_transfer", description=__doc__)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--ways", nargs="+", choices=["pull", *BACKENDS], default=["pull", *BACKENDS])
    parser.add_argument(
        "--lanes", type=int, nargs="+", choices=range(1, MOST_LANES + 1), help="by default, a GPU worker's"
    )
    parser.add_argument("--mib", type=int, choices=[32, 256, 1024], default=1024, help="in a handoff")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", default=3)
    options = parser.parse_args()
    runs = [
        (way, lanes)
        for way in options.ways
        for lanes in ([1] if way == "pull" else options.lanes or [lanes_for(usable_cores(), way)])
    ]
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    (receiver := context.Process(target=_receive, args=(theirs, options, runs), daemon=True)).start()
    theirs.close()
    torch.set_num_threads(1)
    pool = _content(options.mib << 20, select_device(options.device))
    print(f"| way | lanes | {' | '.join(f'{shape}, GB/s' for shape in _SHAPES)} |\n|---|---|---|---|")
    for way, lanes in runs:
        cells = _send(ours, _handoff(way, pool, lanes), pool.nbytes, options.rounds)
        print(f"| {way} | {lanes} | {' | '.join(cells)} |", flush=True)
    receiver.join()


if __name__ == "__main__":
    _main()
