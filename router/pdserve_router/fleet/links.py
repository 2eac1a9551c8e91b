"""Keeps one link to each known address, and the fleet in step with those links."""

import asyncio
import logging
from collections.abc import Iterable

import aiohttp

from pdserve_api.keys import Keys
from pdserve_api.launch import WorkerAddress
from pdserve_api.link import LinkError, WireVersionError, connect
from pdserve_api.wire import ROUTER_LINK_PATH, Hello, ToRouter
from pdserve_router.fleet.codecs import Codecs, UnusableWorkerError
from pdserve_router.fleet.fleet import Fleet
from pdserve_router.fleet.probe import Prober
from pdserve_router.fleet.worker import Worker, worker_name
from pdserve_router.timeouts import Timeouts

logger = logging.getLogger(__name__)


class Links:
    """Connects to each address that discovery passes to `update`, and reconnects when a link ends."""

    def __init__(self, fleet: Fleet, secret: Keys, timeouts: Timeouts) -> None:
        self.prober = Prober(fleet, timeouts)
        self._probing = asyncio.create_task(self.prober.run())
        self._fleet = fleet
        self._secret = secret
        self._timeouts = timeouts
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._codecs = Codecs(self._session, secret)
        self._tasks: dict[WorkerAddress, asyncio.Task[None]] = {}
        self._names: dict[WorkerAddress, str] = {}  # of the worker that was last linked there
        self._errors: dict[WorkerAddress, Exception] = {}

    @property
    def problems(self) -> dict[WorkerAddress, str]:
        """Why each address that has no link has none."""
        return {address: str(error) for address, error in self._errors.items()}

    @property
    def other_wire(self) -> list[WorkerAddress]:
        return [address for address, error in self._errors.items() if isinstance(error, WireVersionError)]

    @property
    def addresses(self) -> list[WorkerAddress]:
        return list(self._tasks)

    @property
    def linked(self) -> list[WorkerAddress]:
        return [worker.address for worker in self._fleet.workers.values()]

    @property
    def partners(self) -> list[WorkerAddress]:
        """The prefill workers of paired pods, as their decode workers name them."""
        urls = (each.partner_url for each in self._fleet.workers.values() if each.info.role == "decode")
        return [WorkerAddress(role="prefill", url=url) for url in urls if url]

    def update(self, addresses: Iterable[WorkerAddress]) -> None:
        """The requests of a worker that is no longer listed resume elsewhere."""
        previous = self._tasks
        self._tasks = {
            address: previous.get(address) or asyncio.create_task(self._keep_linked(address))
            for address in dict.fromkeys(addresses)
        }
        for address in previous.keys() - self._tasks.keys():
            previous[address].cancel()
            self._names.pop(address, None)
            self._errors.pop(address, None)

    async def aclose(self) -> None:
        tasks = [self._probing, *self._tasks.values()]
        self._probing.cancel()
        self.update([])
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    async def _keep_linked(self, address: WorkerAddress) -> None:
        while True:
            delay = self._timeouts.unusable_worker
            try:
                await self._serve_link(address)
            except (WireVersionError, UnusableWorkerError) as error:
                self._note_problem(address, error, logging.WARNING)
            except LinkError as error:
                self._note_problem(address, error, logging.INFO)  # usual while a worker loads
                delay = self._timeouts.reconnect
            except Exception:  # a fault of ours must not cost the deployment a worker for good
                logger.exception("the link to %s at %s failed", self._name(address), address.url)
            await asyncio.sleep(delay)

    async def _serve_link(self, address: WorkerAddress) -> None:
        async with connect(self._session, address.url + ROUTER_LINK_PATH, self._secret, ToRouter) as link:
            link.start_heartbeats()
            hello = await link.receive()
            # On a cluster, colocated workers are in decode's Service.
            if not isinstance(hello, Hello) or (hello.info.role == "prefill") != (address.role == "prefill"):
                raise UnusableWorkerError(f"it did not introduce itself as a {address.role} worker")
            codec = await self._codecs.get(hello.info.compatibility.model.tokenizer, address.url)
            worker = Worker(address, link, hello, codec, self._fleet.shared)
            self._errors.pop(address, None)
            logger.info("linked to %s", worker)
            self._names[address] = worker.name
            self._fleet.add(worker)
            try:
                await worker.listen(self._fleet.announce_change, self._fleet.images)
            finally:
                self._fleet.remove(worker)

    def _name(self, address: WorkerAddress) -> str:
        return self._names.get(address) or worker_name(address)

    def _note_problem(self, address: WorkerAddress, error: Exception, level: int) -> None:
        if str(self._errors.get(address)) != str(error):
            logger.log(level, "no link to %s at %s: %s", self._name(address), address.url, error)
        self._errors[address] = error.with_traceback(None)  # its frames hold the worker's tokenizer
