"""Turns a manifest into local processes, making the quick checks before the slow downloads."""

import asyncio
import json
import os
import secrets
import shlex
import socket
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pdserve_api.errors import UserError
from pdserve_api.keys import api_keys, internal_secret
from pdserve_api.launch import (
    API_KEY_FILE_VARIABLE,
    API_KEY_VARIABLE,
    PIN_VARIABLE,
    SECRET_VARIABLE,
    CoreShare,
    WorkerAddress,
)
from pdserve_api.manifest import load_manifest
from pdserve_api.spec import Spec
from pdserve_api.spec_to_launch import router_launch, served_name, worker_launch, worker_roles
from pdserve_api.wire import Role
from pdserve_cli.extras import require_worker_extra
from pdserve_cli.hints import command_line
from pdserve_cli.up.adapters import LocalAdapters
from pdserve_cli.up.checkpoints import Checkpoints, fetch_checkpoints
from pdserve_cli.up.child import Child, listen
from pdserve_cli.up.first_start import FirstStart
from pdserve_cli.up.memory_file import MemoryFile
from pdserve_cli.up.readiness import wait_until_serving
from pdserve_cli.up.supervisor import Supervisor

MAX_LOCAL_WORKERS = 64

_CORES_FOR_A_ROUTER_PROCESS = 8  # the workers need the others
_NOT_INHERITED = (API_KEY_VARIABLE, API_KEY_FILE_VARIABLE, PIN_VARIABLE)  # by workers


def serve_locally(manifest: Path, overrides: Sequence[str], *, port: int, colocated: bool) -> int:
    """Returns the exit code, once every process has gone."""
    written = load_manifest(manifest, overrides).spec
    spec = written.model_copy(update={"topology": "colocated"}) if colocated else written
    roles = worker_roles(spec)
    if len(roles) > MAX_LOCAL_WORKERS:
        raise UserError(f"`up` runs at most {MAX_LOCAL_WORKERS} workers, not {len(roles)}; lower replicas")
    _require_worker_support()
    keys = api_keys()
    internal_secret()  # if the user gives a file, an error in it shows before the downloads
    with _router_socket(port) as router_socket:
        adapters = LocalAdapters(manifest, overrides, written)
        checkpoints = fetch_checkpoints(spec, manifest.absolute().parent, roles, adapters.fetch)
        environment = os.environ | {SECRET_VARIABLE: secrets.token_urlsafe(32)}
        first = FirstStart({name: value for name, value in environment.items() if name not in _NOT_INHERITED})
        workers = _workers(spec, roles, checkpoints, first)
        addresses = [
            WorkerAddress(role=role, url=w.url, name=w.name) for role, w in zip(roles, workers, strict=True)
        ]
        cores = len(os.sched_getaffinity(0)) // _CORES_FOR_A_ROUTER_PROCESS
        launch = partial(
            router_launch,
            spec,
            workers=addresses,
            local=True,
            default_cores=cores,
            adapter_file=adapters.file.path,
        )
        router = Child("router", "pdserve_router", router_socket, launch, environment)

        async def announce_when_serving() -> None:
            first.remember(await wait_until_serving(router.url, keys))
            adapters.follow()
            print(_announcement(router.url, served_name(spec), has_key=bool(keys)), flush=True)

        supervisor = Supervisor(router, workers, drain_seconds=spec.rollout.drain_seconds)
        return asyncio.run(supervisor.run(announce_when_serving))


def _require_worker_support() -> None:
    if sys.platform != "linux":
        raise UserError("workers run on Linux only, as the Mooncake transfer engine does")
    require_worker_extra("workers need", "mooncake")


def _router_socket(port: int) -> socket.socket:
    try:
        return listen(port)
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise UserError(f"cannot listen on port {port}: {reason}; choose another with --port") from None


def _workers(spec: Spec, roles: list[Role], checkpoints: Checkpoints, first: FirstStart) -> list[Child]:
    board = MemoryFile("cores", size=len(roles))
    sockets = [listen(0) for _ in roles]
    launches = [
        partial(
            worker_launch,
            spec,
            role,
            model_folder=checkpoints.model,
            draft_folder=checkpoints.draft,
            chat_template=checkpoints.chat_template,
            cores=CoreShare(board=board.path, index=index),
            neighbours=(roles[:index], roles[index + 1 :]),
            partner_port=sockets[index ^ 1].getsockname()[1] if spec.topology == "paired" else 0,
        )
        for index, role in enumerate(roles)
    ]
    return [
        Child(
            f"{role}-{roles[:index].count(role)}",
            "pdserve_worker",
            sockets[index],
            partial(first.launch, index, launches[index]),
            first.environment,
            on_exit=partial(board.zero_byte, index),  # or its cores would count as busy for ever
        )
        for index, role in enumerate(roles)
    ]


def _announcement(url: str, model: str, *, has_key: bool) -> str:
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello!"}]})
    key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if has_key else ""
    return (
        f"\nReady at {url}/v1, serving {model}. Ctrl-C stops it. Try:\n\n"
        f"  {command_line('chat', url)}\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(body)}\n"
    )
