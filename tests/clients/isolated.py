"""Runs real workers and real clients in a network namespace that has only loopback.

Each client gets an empty home, and no variable but `PATH` and those that point it at the router.
"""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest

from pdserve_api.layout import CPU_PAGE_SIZE
from tests.support.deployment import Deployment, wait_for, write_manifest

ROOT = Path(__file__).parents[2]
URL, KEY, MODEL = "http://127.0.0.1:8000", "test-key", "org/reciter"

_UNSHARE = ("unshare", "--map-root-user", "--net")
_SET_FLAGS, _IS_UP = 0x8914, 1  # of a network interface
_FIRST_TOKENS = "pdserve_router_time_to_first_token_seconds_count"
_CLIENT_SECONDS = 150


class Run(NamedTuple):
    """What one client printed, and the router's log lines for its replies."""

    output: str
    home: Path
    requests: list

    def check_prefixes(self, turns):
        """Each turn after the first must find all whole pages of the previous prompt."""
        assert [line["status"] for line in self.requests] == [200] * turns
        assert self.requests[0]["cached_tokens"] < self.requests[0]["prompt_tokens"] // 2
        for earlier, later in pairwise(self.requests):
            assert later["cached_tokens"] > earlier["prompt_tokens"] - CPU_PAGE_SIZE

    @property
    def failovers(self):
        return sum(line["failovers"] for line in self.requests)


def run_isolated(folder, model, clients, *settings):
    """`clients` maps a name to a `command`, its `env`, and perhaps `kill`: the turn whose worker dies."""
    if subprocess.run([*_UNSHARE, "true"], check=False).returncode:
        pytest.skip("this user may not make a network namespace")
    write_manifest(folder / "manifest.yaml", model)
    (folder / "plan.json").write_text(json.dumps({"clients": clients, "settings": settings}, default=str))
    subprocess.run([*_UNSHARE, sys.executable, "-m", __name__, folder], cwd=ROOT, check=True)
    report = json.loads((folder / "report.json").read_text())
    return {name: Run(output, folder / name, requests) for name, (output, requests) in report.items()}


def main(folder):
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _IS_UP))
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    plan = json.loads((folder / "plan.json").read_text())
    settings = (f"model.servedName={MODEL}", *plan["settings"])
    with Deployment(
        folder / "manifest.yaml", *settings, env={"PDSERVE_API_KEY": KEY}, port=8000
    ) as deployment:
        report = {name: _run(deployment, folder / name, **client) for name, client in plan["clients"].items()}
    (folder / "report.json").write_text(json.dumps(report))


def _run(deployment, home, command, env, kill=None):
    home.mkdir(exist_ok=True)
    deployment.wait_ready()
    earlier, first_tokens = len(_replies(deployment)), deployment.metrics("router").get(_FIRST_TOKENS, 0)
    env = {"HOME": str(home), "PATH": os.environ["PATH"]} | env
    with (home.with_name(f"{home.name}.out")).open("w+") as output:
        client = subprocess.Popen(command, cwd=home, env=env, stdin=subprocess.DEVNULL, stdout=output)
        try:
            if kill is not None:
                _kill_in_mid_stream(deployment, client, first_tokens + kill + 1)
            status = client.wait(_CLIENT_SECONDS)
        finally:
            client.kill()
            output.seek(0)
            print(printed := output.read())
    assert status == 0
    begun = deployment.metrics("router")[_FIRST_TOKENS] - first_tokens
    wait_for(lambda: len(_replies(deployment)) >= earlier + begun, "the log's lines")
    return printed, _replies(deployment)[earlier:]


def _kill_in_mid_stream(deployment, client, first_tokens):
    """The worker runs only in short slices, so it cannot finish the reply before it is seen to have begun."""
    (pid,) = (worker["pid"] for worker in deployment.workers("decode"))
    deadline = time.monotonic() + _CLIENT_SECONDS
    os.kill(pid, signal.SIGSTOP)
    while deployment.metrics("router").get(_FIRST_TOKENS, 0) < first_tokens:
        if client.poll() is not None or time.monotonic() > deadline:
            break
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.005)
        os.kill(pid, signal.SIGSTOP)
    os.kill(pid, signal.SIGKILL)


def _replies(deployment):
    lines = (line[line.index("{") :] for line in deployment.output.splitlines() if '"route":"/v1/' in line)
    return [line for line in map(json.loads, lines) if "models" not in line["route"]]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
