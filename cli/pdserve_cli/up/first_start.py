"""Holds restarted workers to the files and the cache sizes of the first start."""

from collections.abc import Callable, Sequence

import msgspec

from pdserve_api.errors import UserError
from pdserve_api.launch import PIN_VARIABLE, Listener, WorkerLaunch
from pdserve_cli.up.readiness import ReadyWorker


class FirstStart:
    """Remembers what the workers had loaded when the deployment began to serve."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment  # of every worker; `remember` adds the pin to it
        self._cache_tokens: list[int] = []

    def remember(self, workers: Sequence[ReadyWorker]) -> None:
        if len({worker.pin for worker in workers}) > 1:
            raise UserError("the model's or the draft's files changed while the workers loaded; start again")
        self.environment[PIN_VARIABLE] = msgspec.json.encode(workers[0].pin).decode()
        self._cache_tokens = [worker.cache_tokens for worker in workers]

    def launch(
        self, index: int, make: Callable[..., WorkerLaunch], listener: Listener, *, error_file: str
    ) -> WorkerLaunch:
        """Returns the record that `make` gives the worker at `index`, with its earlier cache size."""
        tokens = self._cache_tokens[index] if self._cache_tokens else None
        return msgspec.structs.replace(make(listener, error_file=error_file), earlier_cache_tokens=tokens)
