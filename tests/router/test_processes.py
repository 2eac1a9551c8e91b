"""A router of several processes acts as one."""

import asyncio
import signal

import psutil
import pytest

from pdserve_api.spec import Spec
from pdserve_api.spec_to_launch import router_launch
from pdserve_router.budget import Account, Budget
from pdserve_router.errors import ApiError
from pdserve_router.processes import KEPT_CONNECTIONS
from pdserve_router.shared import Shared
from tests.router.rig import HELLO, TEXT, WAITING, eventually, text_of
from tests.router.test_process import assert_clean_exit, spawn

CHAT = "/v1/chat/completions"


async def crowded(rig, workers, **options):
    """Starts two processes. On return, `rig.http` is with the first, and new clients go to the other."""
    process = await spawn(rig, *workers, processes=2, **options)
    (other,) = psutil.Process(process.pid).children()
    for _ in range(KEPT_CONNECTIONS):
        rig.callback((await asyncio.open_connection("127.0.0.1", rig.port))[1].close)

    async def is_handed_over():
        _, writer = await asyncio.open_connection("127.0.0.1", rig.port)
        await asyncio.sleep(0.05)
        peers = [each.raddr and each.raddr.port for each in other.net_connections()]
        writer.close()
        return writer.get_extra_info("sockname")[1] in peers

    await eventually(is_handed_over)
    await eventually(lambda: asyncio.sleep(0, all(len(each._links) == 2 for each in workers)))
    return process, other


async def test_two_processes_share_the_queue_load_prefixes_and_metrics_and_drain_together(unstarted):
    rig = unstarted
    workers = [await rig.start_worker("colocated", manual=True) for _ in range(2)]
    for worker in workers:
        worker.prefix_tokens = 4096
    process, _ = await crowded(rig, workers, max_queue=1, drain_seconds=600)
    first = rig.http
    await rig.open_clients("sesame")

    async def post(session, **body):
        async with session.post(CHAT, json={"messages": HELLO} | body) as response:
            return response.status

    async def arrived(count):
        await eventually(lambda: asyncio.sleep(0, sum(len(each.attempts) for each in workers) == count))

    calls = []
    for count, session in enumerate((first, rig.http), start=1):
        calls.append(asyncio.create_task(post(session)))
        await arrived(count)
    attempts = [await each.next_attempt() for each in workers]  # each process knew of the other's
    assert len({id(each._link) for each in attempts}) == 2
    assert (await rig.metric(WAITING), await rig.metric("open_requests"), await post(rig.http)) == (2, 2, 429)
    for attempt in attempts:
        attempt.finish()
    assert await asyncio.gather(*calls) == [200, 200]
    for session in (rig.http, first):
        rig.http = session
        assert await rig.metric("completion_tokens_total") == 2 * len(workers[0].script)
        assert await rig.metric("inter_token_latency_seconds_count") == 2 * len(workers[0].script) - 2
        assert await rig.metric("requests_total", route=CHAT, status="429") == 1

    long = [{"role": "user", "content": "the fox " * 100}]
    call = asyncio.create_task(post(first, messages=long))
    await arrived(3)
    (holder,) = (each for each in workers if len(each.attempts) == 2)
    (await holder.next_attempt()).finish()
    await call
    for _ in range(2):  # on ties, the workers would take turns
        call = rig.chat(long)
        (await holder.next_attempt()).finish()
        await call

    stream, attempt = await rig.open_stream(holder, messages=long)
    process.terminate()

    async def is_draining():
        return (await rig.get("/health"))[0] == 503

    await eventually(is_draining)
    assert await rig.metric("open_requests") == 1
    attempt.finish()
    assert await text_of(stream) == TEXT
    await assert_clean_exit(process)


@pytest.mark.parametrize("victim", [0, 1])
async def test_when_one_process_dies_the_other_follows(unstarted, victim):
    worker = await unstarted.start_worker("colocated", manual=True)
    process, other = await crowded(unstarted, [worker])
    stream, _ = await unstarted.open_stream(worker)
    (process, other)[victim].send_signal(signal.SIGKILL)
    _, log = await asyncio.wait_for(process.communicate(), 30)  # both hold the pipe
    assert process.returncode and f"router process {victim} has ended" in log.decode()
    with pytest.raises(Exception, match=r"(?i)connection"):
        await text_of(stream)


class Holder:
    is_stalled, error = False, None

    def end(self, error):
        self.error = error


def test_processes_have_one_budget_and_the_one_above_its_share_makes_room():
    first = Shared(2)
    budgets = [Budget(100 << 20, each) for each in (first, Shared(2, 1, first.descriptor))]
    large, small = (Account(budget, Holder(), "") for budget in budgets)
    large.reserve(70 << 20)
    with pytest.raises(ApiError, match="memory for requests is in use"):
        small.reserve(10 << 20)
    small.add(40 << 20)
    budgets[0].settle()
    assert (large.holder.error.status, small.holder.error) == (429, None)
    assert [budget.total for budget in budgets] == [40 << 20] * 2


@pytest.mark.parametrize(
    ("resources", "default_cores", "expected"),
    [
        ({}, 0, (1, 2048)),
        ({}, 2, (2, 3072)),
        ({"requests": {"cpu": "500m"}}, 4, (1, 2048)),
        ({"requests": {"cpu": 1}, "limits": {"cpu": "3500m"}}, 1, (4, 5120)),
        ({"requests": {"cpu": 8, "memory": "3Gi"}}, 1, (3, 3072)),
        ({"limits": {"cpu": 64}}, 1, (16, 17408)),
    ],
)
def test_a_router_has_a_process_for_each_core_that_its_memory_allows(resources, default_cores, expected):
    spec = Spec.model_validate(
        {"model": {"uri": "a/b", "architecture": "llama"}, "router": {"resources": resources}}
    )
    launch = router_launch(spec, None, [], default_cores=default_cores)
    assert (launch.processes, launch.memory_mib) == expected
