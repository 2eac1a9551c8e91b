"""What a step costs between ranks: no wait for a reply, and no gathered logits."""

from aiohttp import web
from aiohttp.test_utils import TestServer

from pdserve_api import link
from pdserve_api.launch import ParallelConfig
from pdserve_worker.distributed.group import Group
from pdserve_worker.ranks import follower, messages
from pdserve_worker.ranks.follower_links import FollowerLink
from pdserve_worker.ranks.messages import Launch
from pdserve_worker.runner.sampler import StepMasks
from tests.support.ranks import REQUESTS, assert_alike
from tests.support.workers import SECRET, colocated, until


async def test_ranks_get_a_step_ahead_and_each_holds_only_its_own_rows_logits(model, monkeypatch):
    async with colocated(model, dtype="float32") as pair:
        expected = await pair.generate_all(REQUESTS)
    launches, gathered, swapped = [], [], []
    call, gather, swap = FollowerLink.call, Group.gather, Group.swap

    def noted_call(link, command):
        reply = call(link, command)
        if isinstance(command, Launch):
            launches.append(reply)
            if len(launches) == 5:  # no rank can end this step, since rank 0 does not begin it
                pair.decode.may_step.clear()
        return reply

    # Padded batches overlap their steps, as on a GPU.
    async with colocated(model, dtype="float32", ranks=ParallelConfig(tp=2), pad_batches=True) as pair:
        monkeypatch.setattr(FollowerLink, "call", noted_call)
        monkeypatch.setattr(Group, "gather", lambda group, x: gathered.append(x.shape) or gather(group, x))
        monkeypatch.setattr(Group, "swap", lambda group, x: swapped.append(x.shape) or swap(group, x))
        replies = [pair.start(**request) for request in REQUESTS]
        try:
            await until(lambda: len(launches) >= 5 and sum(not each.done() for each in launches) == 2, 30)
        finally:
            pair.decode.may_step.set()
        await until(lambda: all(reply.ended.is_set() for reply in replies))
    assert_alike(replies, expected)
    (own_vocabulary,) = {shape[-1] for shape in swapped}
    assert gathered and max(shape[-1] for shape in gathered) < own_vocabulary


async def test_a_rank_takes_a_steps_masks_whatever_their_size(monkeypatch):
    monkeypatch.setattr(link, "MAX_FRAME_BYTES", 1000)
    call = messages.Call(0, messages.Finish(StepMasks(b"", bytes(2000))))

    async def lead(request):
        async with link.accept(request, socket := link.server_socket(), messages.ToLeader) as leader:
            leader.send(call)
        return socket

    (app := web.Application()).router.add_get(messages.RANK_LINK_PATH, lead)
    async with TestServer(app) as server, follower._link_to((server.host, server.port), SECRET) as own:
        assert await own.receive() == call
