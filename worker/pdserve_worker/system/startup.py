"""Times the phases of a worker's start. Import it first, since its clock starts then."""

import logging
import time

_log = logging.getLogger(__name__)
_ended = time.monotonic()
_seconds: dict[str, float] = {}


def end_phase(name: str) -> None:
    """Counts the time since the last phase ended towards this one."""
    global _ended
    now = time.monotonic()
    _seconds[name], _ended = _seconds.get(name, 0) + now - _ended, now


def log_phases() -> None:
    phases = ", ".join(f"{name} {seconds:.2f}" for name, seconds in _seconds.items())
    _log.info("started in %.2f s: %s", sum(_seconds.values()), phases)
