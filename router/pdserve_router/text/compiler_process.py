"""Serves a `GrammarCompiler`. It forks for each grammar, and the kernel ends a fork at its limits.

It exits when its standard input closes, so it never outlives the router.
"""

import contextlib
import os
import resource
import signal
import sys
import traceback
from typing import NamedTuple, NoReturn

import msgspec

from pdserve_api.helper_process import read_frame, write_frame
from pdserve_router.errors import ApiError
from pdserve_router.text.grammar_job import GrammarJob

MAX_BYTES = 192 << 20

_NICENESS = 5  # the router's loop goes first, and under `pdserve up` the workers' steps
_JOBS = msgspec.json.Decoder(GrammarJob)


class Outcome(NamedTuple):
    """A grammar, or the reason why there is none."""

    grammar: str | None
    error: str = ""
    param: str | None = None


def _serve(seconds: float) -> None:
    os.nice(_NICENESS)
    while True:
        work = read_frame(sys.stdin.buffer)
        if (fork := os.fork()) == 0:
            _build(work, seconds)
        status = os.waitpid(fork, 0)[1]
        if os.WIFSIGNALED(status):
            write_frame(sys.stdout.buffer, b"")
        elif status:
            return


def _build(work: bytes, seconds: float) -> NoReturn:
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            outcome = Outcome(_JOBS.decode(work).build())
        except ApiError as error:
            outcome = Outcome(None, str(error), error.param)
        signal.setitimer(signal.ITIMER_PROF, 0)
        write_frame(sys.stdout.buffer, msgspec.json.encode(outcome))
    except MemoryError:
        os.abort()  # as llguidance does
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError):
        _serve(float(sys.argv[1]))
