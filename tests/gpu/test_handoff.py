"""Each way of handing over, between pools in GPU memory."""

import contextlib
import multiprocessing

import pytest
import torch

from pdserve_tools.selftest.transfer import check_pull
from pdserve_worker.transfer import BACKENDS
from pdserve_worker.transfer.staging import FRAME_BYTES
from tests.support.deployment import wait_for
from tests.worker.transfer.links import handoff_for, is_reversed, link, random_pool, reversing

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

SIZE = 6 * FRAME_BYTES
LENGTHS = (SIZE // 3, 3 * 4096, 48)  # by DMA alone, and by the kernel
_BALLAST_BYTES = 6 << 30  # enough to stand out from what other tests allocate meanwhile


@pytest.mark.parametrize("backend", BACKENDS)
def test_staged_pieces_arrive_in_their_places(backend):
    destination = torch.zeros_like(source := random_pool(SIZE, "cuda"))
    with link(handoff_for(source, backend, 3), handoff_for(destination, backend, 2)) as (outlet, inlet):
        assert inlet.mode == "staged"
        for length in LENGTHS:
            torch.cuda.synchronize()
            outlet.write([(0, reversing(SIZE, length))])
            assert is_reversed(source, destination, length)


def test_a_mapped_pool_outlives_its_killed_owner():
    passed, detail = check_pull(torch.device("cuda", 0))
    print(detail)
    assert passed


def prefill(pipe):
    source = torch.empty(_BALLAST_BYTES, dtype=torch.uint8, device="cuda")[-SIZE:]
    source.copy_(random_pool(SIZE))
    torch.cuda.synchronize()
    pipe.send((handoff := handoff_for(source, "pull")).outbox())
    outlet = handoff.outlet(0, [pipe.recv()])
    while length := pipe.recv():
        outlet.write([(0, reversing(SIZE, length))])
        pipe.send(None)


def test_decode_pulls_and_gives_a_dead_workers_memory_back():
    source, destination = random_pool(SIZE, "cuda"), torch.zeros(SIZE, dtype=torch.uint8, device="cuda")
    ours, theirs = multiprocessing.Pipe()
    owner = multiprocessing.get_context("spawn").Process(target=prefill, args=(theirs,), daemon=True)
    with ours, theirs:
        owner.start()
        theirs.close()
        with contextlib.closing(handoff_for(destination, "pull").inlet([ours.recv()])) as inlet:
            ours.send(inlet.entrance.encode())
            for length in LENGTHS:
                torch.cuda.synchronize()
                ours.send(length)
                ours.recv()
                assert is_reversed(source, destination, length)
            owner.kill()
            owner.join()
            held, _ = torch.cuda.mem_get_info()
    wait_for(lambda: torch.cuda.mem_get_info()[0] - held > _BALLAST_BYTES // 2, "the memory to come back", 10)
