"""Builds grammars in other processes, since only a process can be stopped when a schema takes too long."""

import asyncio
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from pdserve_api.helper_process import Helper, read_frame, write_frame
from pdserve_router.errors import ApiError
from pdserve_router.text.compiler_process import MAX_BYTES, Outcome
from pdserve_router.text.grammar_job import GrammarJob
from pdserve_router.text.memo import Shelf

QUICK_SECONDS = 0.05
MAX_SECONDS = 2.0


class GrammarCompiler:
    """Gives every grammar a short turn, and those that need more a long one in a queue of their own.

    Both are in processor time, so that a busy machine refuses no more than a quiet one.
    """

    def __init__(self) -> None:
        self._lanes = _Lane(QUICK_SECONDS), _Lane(MAX_SECONDS)

    async def build(self, work: GrammarJob, shelf: Shelf | None = None) -> str:
        """Returns the grammar, or raises the refusal that its client gets."""
        if shelf is None:
            return await self._compile(work)
        key = shelf.within("grammars").digest(msgspec.json.encode(work))
        if (grammar := shelf.memo.get(key)) is None:
            grammar = await self._compile(work)
            shelf.memo.put(key, grammar, sys.getsizeof(grammar))
        return str(grammar)

    async def _compile(self, work: GrammarJob) -> str:
        for lane in self._lanes:
            if (outcome := await lane.run(work)) is not None:
                if outcome.grammar is None:
                    raise ApiError(outcome.error, param=outcome.param)
                return outcome.grammar
        raise ApiError(
            f"`{work.param}` is too complex to enforce: compiling it takes more than {MAX_SECONDS:g} s or "
            f"{MAX_BYTES >> 20} MiB",
            param=work.param,
        )

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()


class _Lane:
    """Runs one job at a time, the newest and the oldest in turn.

    So a job need not wait for another client's backlog, and a stream of later ones cannot bury it.
    """

    def __init__(self, seconds: float) -> None:
        self._waiting: list[tuple[GrammarJob, Future[Outcome | None]]] = []
        self._takes_newest = True
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._helper = Helper("pdserve_router.text.compiler_process", str(seconds))

    async def run(self, work: GrammarJob) -> Outcome | None:
        """Returns None if the work was stopped at a limit."""
        job = work, Future[Outcome | None]()
        self._waiting.append(job)
        self._thread.submit(self._run_next)
        return await asyncio.wrap_future(job[1])

    def close(self) -> None:
        for _, future in list(self._waiting):
            future.cancel()
        self._thread.submit(self._helper.close)
        self._thread.shutdown(wait=False)

    def _run_next(self) -> None:
        work, future = self._waiting.pop(-1 if self._takes_newest else 0)
        if future.set_running_or_notify_cancel():
            self._takes_newest = not self._takes_newest
            try:
                future.set_result(self._exchange(work))
            except Exception as error:
                future.set_exception(error)

    def _exchange(self, work: GrammarJob) -> Outcome | None:
        with self._helper.exchange() as (jobs, replies):
            write_frame(jobs, msgspec.json.encode(work))
            reply = read_frame(replies)
            return msgspec.json.decode(reply, type=Outcome) if reply else None
