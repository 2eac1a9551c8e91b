"""Loads the adapters that routers ask for while the worker serves, and drops those that nobody needs."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable
from functools import partial

from pdserve_api import wire
from pdserve_api.adapter_source import AdapterSource
from pdserve_api.adapters import fetch_adapter, pinned
from pdserve_api.errors import UserError
from pdserve_api.hub import is_folder
from pdserve_api.peft import check_base_name, read_adapter
from pdserve_kernels.interface.adapters import ADAPTER_SLOTS
from pdserve_worker.engine.calibration import adapter_warm_ups
from pdserve_worker.engine.worker import Worker
from pdserve_worker.ranks.adapters import describe
from pdserve_worker.ranks.messages import DropAdapter, LoadAdapter
from pdserve_worker.ranks.rank_group import RankGroup
from pdserve_worker.serving.decode import RouterLink
from pdserve_worker.serving.step_loop import StepLoop
from pdserve_worker.system.tasks import Spawn, in_daemon_thread

_FETCHES = 4  # at a time
_SWEEP_SECONDS = 0.5
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 2, 60
_MAX_PROBLEM_CHARACTERS = 1000

_log = logging.getLogger(__name__)


class AdapterKeeper:
    """Keeps what any linked router lists, and what any request uses. Equal adapters share a slot."""

    def __init__(
        self,
        worker: Worker,
        ranks: RankGroup,
        steps: StepLoop,
        spawn: Spawn,
        model: str,
        requests: Callable[[], Iterable[wire.Request]],
    ) -> None:
        """`model` is where the base model came from, and `requests` are those that may still get a step."""
        self._worker = worker
        self._ranks = ranks
        self._steps = steps
        self._spawn = spawn
        self._model = model
        self._requests = requests
        self._slots = worker.engine.codec.adapter_slots
        self._lists: dict[RouterLink, list[AdapterSource]] = {}
        self._states: dict[AdapterSource, wire.AdapterState] = {}  # of all that is wanted
        self._keeping: set[AdapterSource] = set()  # these have a task
        self._fetching = asyncio.Semaphore(_FETCHES)
        self._changing = asyncio.Lock()  # of the slots
        self._dropped = asyncio.Event()
        self._is_sweeping = self._is_warm = False

    def want(self, router: RouterLink, sources: list[AdapterSource]) -> None:
        self._lists[router] = sources
        self._follow_lists()
        self._announce(router)

    def router_left(self, router: RouterLink) -> None:
        """The last router's list stays in force until there is another."""
        if self._lists.pop(router, None) and self._lists:
            self._follow_lists()

    def _follow_lists(self) -> None:
        loaded = {state.loaded for state in self._states.values()}
        self._states = {
            source: self._states.get(source)
            or wire.AdapterState(source, source if source in loaded else None)
            for sources in self._lists.values()
            for source in sources
        }
        for source, state in self._states.items():
            if state.loaded is None and source not in self._keeping:
                self._keeping.add(source)
                self._spawn(self._keep(source))
        self._start_sweeping()

    def _announce(self, *routers: RouterLink) -> None:
        for router in routers:
            router.send(wire.AdapterStates([self._states[source] for source in self._lists[router]]))

    def _note(self, state: wire.AdapterState) -> None:
        if self._states.get(state.source, state) != state:
            self._states[state.source] = state
            self._announce(*self._lists)
            if state.problem:
                _log.warning("refused adapter %r: %s", state.source.name, state.problem)
            else:
                _log.info("loaded adapter %r", state.source.name)

    async def _keep(self, source: AdapterSource) -> None:
        """A refusal may pass: a download can work next time, and a dropped adapter makes room."""
        delay = _FIRST_RETRY_SECONDS
        while source in self._states and self._states[source].loaded is None:
            dropped = self._dropped
            try:
                await self._load(source)
            except Exception as error:  # no adapter's files may end the worker
                self._note(wire.AdapterState(source, None, describe(error)[:_MAX_PROBLEM_CHARACTERS]))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(dropped.wait(), delay)
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
        self._keeping.remove(source)
        self._start_sweeping()

    async def _load(self, source: AdapterSource) -> None:
        async with self._fetching:
            found = await in_daemon_thread(partial(self._find, source))
        async with self._changing:
            await self._drop_unneeded(but=found.fingerprint)
            if found.fingerprint not in self._slots:
                if not (free := set(range(1, ADAPTER_SLOTS)).difference(self._slots.values())):
                    raise UserError(f"requests still use {len(self._slots)} others, which is the limit")
                try:
                    await self._ranks.change_adapters(LoadAdapter(slot := min(free), found))
                    await self._warm_up()
                except Exception:
                    await self._ranks.change_adapters(DropAdapter(slot))  # some ranks may have it
                    raise
                self._slots[found.fingerprint] = slot
            self._note(wire.AdapterState(source, found))

    def _find(self, source: AdapterSource) -> AdapterSource:
        adapter = read_adapter(fetch_adapter(source))
        if not is_folder(self._model):
            check_base_name(adapter, self._model, source.base_model)
        self._worker.adapters.check(adapter)
        return pinned(source, adapter)

    async def _warm_up(self) -> None:
        """Records the graphs of steps with adapters. Real steps run in between."""
        groups = self._worker.mesh.data.size
        for work in () if self._is_warm else adapter_warm_ups(self._worker.engine):
            launch = partial(self._ranks.launch, [work] * groups, 1, [None] * groups)
            await (await self._steps.between_steps(launch)).outputs()
        self._is_warm = True

    def _unwanted(self) -> set[str]:
        wanted = {(state.loaded or state.source).fingerprint for state in self._states.values()}
        return self._slots.keys() - wanted

    def _start_sweeping(self) -> None:
        if self._unwanted() and not self._is_sweeping:
            self._is_sweeping = True
            self._spawn(self._sweep())

    async def _sweep(self) -> None:
        while self._unwanted():
            await asyncio.sleep(_SWEEP_SECONDS)
            async with self._changing:
                await self._drop_unneeded()
        self._is_sweeping = False

    async def _drop_unneeded(self, but: str = "") -> None:
        def release() -> list[int]:
            unneeded = self._unwanted() - {but, *(request.adapter for request in self._requests())}
            return [self._slots.pop(fingerprint) for fingerprint in unneeded]

        # Between steps, every step that names one of them has been launched, and so runs before the drop.
        for slot in await self._steps.between_steps(release) if self._unwanted() else ():
            await self._ranks.change_adapters(DropAdapter(slot))
            self._dropped.set()
            self._dropped = asyncio.Event()
