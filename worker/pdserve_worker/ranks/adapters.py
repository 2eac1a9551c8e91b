"""Loads and drops one rank's share of an adapter. Only the change to the bank holds up steps."""

import asyncio
from concurrent.futures import Executor

from pdserve_api.adapter_source import AdapterSource
from pdserve_api.adapters import fetch_adapter, pinned
from pdserve_api.errors import UserError
from pdserve_api.peft import read_adapter
from pdserve_worker.engine.adapter_bank import AdapterBank, Staged
from pdserve_worker.ranks.messages import DropAdapter, LoadAdapter, Reply
from pdserve_worker.system.tasks import in_daemon_thread


async def change_adapters(
    bank: AdapterBank, engine_thread: Executor, command: LoadAdapter | DropAdapter
) -> Reply:
    loop = asyncio.get_running_loop()
    if isinstance(command, DropAdapter):
        await loop.run_in_executor(engine_thread, bank.drop, command.slot)
        return Reply()
    try:
        staged = await in_daemon_thread(lambda: _stage(bank, command.source))
        await loop.run_in_executor(engine_thread, bank.place, command.slot, staged)
    except Exception as error:  # no adapter's files may end the worker
        return Reply(adapter_problem=describe(error))
    return Reply()


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, UserError | OSError) else repr(error)


def _stage(bank: AdapterBank, source: AdapterSource) -> Staged:
    """The leader took the source's fingerprint before, so an equal one afterwards vouches for the values."""
    staged = bank.stage(adapter := read_adapter(fetch_adapter(source)))
    pinned(source, adapter)
    return staged
