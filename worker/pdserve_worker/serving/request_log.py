"""Logs each request as it arrives, so that its id finds the workers that had it, even if they crashed."""

import logging

from pdserve_api.wire import Request

_log = logging.getLogger(__name__)


def log_arrival(request: Request) -> None:
    """A prompt's further choices are logged only when they resume."""
    if request.emitted or not request.sampling.choice:
        _log.info(
            "request %s (%s): %d prompt tokens, %d already generated",
            request.client_id or request.id,
            request.id,
            len(request.prompt),
            len(request.emitted),
        )
