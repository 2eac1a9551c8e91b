"""Starts and stops each server."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from pdserve_api import UserError, load_manifest
from pdserve_api.launch import API_KEY_FILE_VARIABLE, API_KEY_VARIABLE
from pdserve_cli.endpoint import Endpoint, RequestError
from pdserve_cli.up.checkpoints import fetch_checkpoints

# The overrides that each variant stands for.
VARIANTS = {
    "shipped": [],
    "off": ["speculative=null", "prefill.speculative=null", "decode.speculative=null"],
    "static": ["speculative.verify=static"],
    "adaptive": ["speculative.verify=adaptive"],
    "ngram": ["speculative.method=ngram", "speculative.draft=null"],
    "int8": ["model.quantization=int8"],
    "colocated": [],
}

_VLLM_SETTINGS = (
    "VLLM_NO_USAGE_STATS=1",
    "VLLM_HOST_IP=127.0.0.1",
    "GLOO_SOCKET_IFNAME=lo",
    "VLLM_CPU_KVCACHE_SPACE=2",
)
_START_SECONDS = 600
_STOP_SECONDS = 30


class Server(Protocol):
    name: str

    def command(self, port: int) -> list[str]: ...


class PdServe:
    NAME = "pdserve"

    def __init__(self, manifest: Path, variant: str, overrides: Sequence[str]) -> None:
        parts = variant.split("+")
        if unknown := [part for part in parts if part not in VARIANTS and "=" not in part]:
            raise UserError(f"there is no variant {unknown[0]!r}; choose from {', '.join(VARIANTS)}")
        overrides = [*overrides, *(override for part in parts for override in VARIANTS.get(part, [part]))]
        self.name = f"{self.NAME} {variant}"
        self.spec = load_manifest(manifest, overrides).spec
        self.checkpoints = fetch_checkpoints(self.spec, manifest.absolute().parent)  # so starts are warm
        self._arguments = [str(manifest), *(f"--set={override}" for override in overrides)]
        self._arguments += ["--colocated"] if "colocated" in parts else []

    def command(self, port: int) -> list[str]:
        return [sys.executable, "-m", "pdserve_cli", "up", *self._arguments, "--port", str(port)]


class LlamaServer:
    NAME = "llama.cpp"

    def __init__(self, binary: Path, weights: Path, threads: int, options: Sequence[str] = ()) -> None:
        """`weights` comes from `write_gguf`."""
        self.name = " ".join([self.NAME, *{weights.stem} - {"BF16"}, *options])
        self._command = [str(binary.absolute()), "-m", str(weights), "-t", str(threads)]
        self._command += ["-np", "8", "-c", "32768", "--no-webui", *options]

    def command(self, port: int) -> list[str]:
        return [*self._command, "--host", "127.0.0.1", "--port", str(port)]


def write_gguf(checkpoint: str, folder: Path, kind: Literal["BF16", "Q8_0"]) -> Path:
    """In a process of its own, which keeps torch out of the client."""
    weights, converter = folder / f"{kind}.gguf", Path(__file__).with_name("to_gguf.py")
    if subprocess.run([sys.executable, converter, checkpoint, weights, kind]).returncode:
        raise UserError("the checkpoint could not be converted for llama.cpp")
    return weights


class Vllm:
    NAME = "vLLM"

    def __init__(self, binary: Path, checkpoint: str, cores: Sequence[int], options: Sequence[str]) -> None:
        self.name = " ".join([self.NAME, *options])
        self._command = ["env", *_VLLM_SETTINGS, f"VLLM_CPU_OMP_THREADS_BIND={','.join(map(str, cores))}"]
        self._command += [str(binary.absolute()), "serve", checkpoint, "--dtype", "bfloat16", *options]

    def command(self, port: int) -> list[str]:
        return [*self._command, "--host", "127.0.0.1", "--port", str(port)]


@dataclass(frozen=True)
class Running:
    url: str
    pid: int
    start_seconds: float
    log: Path


@contextlib.contextmanager
def running(server: Server, key_file: Path | None = None) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    environment = os.environ | {API_KEY_VARIABLE: "", API_KEY_FILE_VARIABLE: str(key_file or "")}
    with tempfile.NamedTemporaryFile() as output:
        started, log = time.perf_counter(), Path(output.name)
        process = subprocess.Popen(
            server.command(port), env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.perf_counter() - started > _START_SECONDS:
                    raise UserError(
                        f"{server.name} did not start:\n{log.read_text(errors='replace')[-2000:]}"
                    )
                time.sleep(0.1)
            yield Running(url, process.pid, time.perf_counter() - started, log)
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()
            process.wait()


def _is_healthy(url: str) -> bool:
    try:
        Endpoint(url).get("/health")
    except RequestError:
        return False
    return True
