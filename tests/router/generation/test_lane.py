import asyncio
import contextlib
import threading

from pdserve_router.generation.lane import Lane


async def test_small_work_passes_large_and_cancelled_work_never_runs():
    ran, started, release, done = [], threading.Event(), threading.Event(), threading.Event()
    with contextlib.closing(Lane("test")) as lane:
        blocker = asyncio.create_task(lane.run(lambda: started.set() or release.wait(30), 0))
        await asyncio.to_thread(started.wait, 30)
        sizes = (10**7, 10**6, 10**5, 1)
        jobs = [asyncio.create_task(lane.run(lambda size=size: ran.append(size), size)) for size in sizes]
        last = asyncio.create_task(lane.run(done.set, 10**8))
        await asyncio.sleep(0)
        jobs[1].cancel()
        await asyncio.wait([jobs[1]])
        release.set()
        assert done.wait(30)  # with the loop blocked: the thread needs no turn of it between jobs
        await asyncio.wait([blocker, last, *jobs])
    assert ran == [1, 10**5, 10**7]
