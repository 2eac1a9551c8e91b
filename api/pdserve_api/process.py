"""Runs a worker or router process: its launch record, start-up errors, signals and listening socket."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import uvloop
from aiohttp.http_exceptions import HttpProcessingError

from pdserve_api.errors import UserError
from pdserve_api.keys import Keys, internal_secret
from pdserve_api.launch import (
    LAUNCH_VARIABLE,
    POD_IP_VARIABLE,
    SECRET_VARIABLE,
    USER_ERROR_EXIT_CODE,
    Listener,
    ProcessLaunch,
)

Launch = TypeVar("Launch", bound=ProcessLaunch)


def run_process(
    kind: type[Launch],
    serve: Callable[[Launch, Keys], Coroutine[Any, Any, None]],
    formatter: logging.Formatter | None = None,
    run: Callable[[Coroutine[Any, Any, None]], None] = uvloop.run,
) -> int:
    """Runs `serve(launch, internal_secret)`, and returns the exit code.

    With a `formatter`, warnings and the error that ends the process pass through it too.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    if formatter is not None:
        logging.root.handlers[0].setFormatter(formatter)
        logging.captureWarnings(True)
        sys.excepthook = lambda *error: logging.root.error("the process has crashed", exc_info=error)
    logging.getLogger("aiohttp.server").addFilter(_without_request_bytes)
    for name in ("httpx", "httpx2"):  # the hub's client would log each URL, with a download's signature
        logging.getLogger(name).setLevel(logging.WARNING)
    error_file = None
    try:
        launch = _read_launch(kind)
        error_file = launch.error_file
        run(serve(launch, internal_secret() or required_variable(SECRET_VARIABLE)))
    except UserError as error:
        if error_file:
            Path(error_file).write_text(str(error), encoding="utf-8")
        if not error_file or POD_IP_VARIABLE in os.environ:  # a pod's log should tell, too
            if formatter is None:
                print(f"error: {error}", file=sys.stderr)
            else:
                logging.root.error("%s", error)
        return USER_ERROR_EXIT_CODE
    return 0


def termination_event() -> asyncio.Event:
    """Set by SIGTERM or SIGINT, which from now on ask for a drain instead of ending the process."""
    event = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event


def listening_socket(listener: Listener) -> socket.socket:
    if listener.descriptor is not None:
        return socket.socket(fileno=listener.descriptor)
    family = socket.AF_INET6 if ":" in listener.host else socket.AF_INET
    try:
        return socket.create_server((listener.host, listener.port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise UserError(f"cannot listen on {listener.host}:{listener.port}: {reason}") from None


def _without_request_bytes(record: logging.LogRecord) -> bool:
    """Removes the line that aiohttp could not parse from its log, since it may hold a key."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg = f"{record.getMessage()}: it is not valid HTTP ({type(error).__name__})"
        record.args = record.exc_info = None
    return True


def _read_launch(kind: type[Launch]) -> Launch:
    try:
        launch = msgspec.json.decode(required_variable(LAUNCH_VARIABLE), type=kind)
    except msgspec.DecodeError as error:
        raise UserError(
            f"{LAUNCH_VARIABLE} is not a valid launch record: {error}. "
            "If the manifest uses an option that is newer than this image, use a newer image"
        ) from None
    if launch.listener.host:
        return launch
    listener = Listener(host=required_variable(POD_IP_VARIABLE), port=launch.listener.port)
    return msgspec.structs.replace(launch, listener=listener)


def required_variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise UserError(f"{name} is not set; start this process through `pdserve up` or the operator")
    return value
