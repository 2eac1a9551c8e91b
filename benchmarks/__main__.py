"""Runs the reference workloads against pdserve, llama.cpp and vLLM, on the same cores and weights.

Rounds are interleaved, every server starts afresh for each, and the tables show medians.
"""

import argparse
import json
import os
import platform
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measure import Settings, measure
from benchmarks.report import print_tables
from benchmarks.servers import VARIANTS, LlamaServer, PdServe, Server, Vllm, write_gguf
from benchmarks.workloads import ACCEPTANCE, SPEED
from pdserve_api import UserError
from pdserve_cli.bench.prompts import read_prompts
from pdserve_cli.outputs import make_room

_FOLDER = Path(__file__).parent


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--manifest", type=Path, default=_FOLDER.parent / "examples" / "smollm2.yaml")
    add("--prompts", type=Path, help='JSON lines, each with a "prompt"')
    add(
        "--variants",
        nargs="+",
        default=["shipped"],
        help=f"ours: {', '.join(VARIANTS)} or PATH=VALUE; join several with +, as in off+colocated",
    )
    add("--set", action="append", default=[], metavar="PATH=VALUE", help="applies to all of our variants")
    add(
        "--llama-server",
        type=Path,
        metavar="BINARY",
        help="a peer; beside an int8 variant, it also runs Q8_0",
    )
    add(
        "--llama-args",
        action="append",
        default=[],
        help="one more peer row, with these further options, as in --llama-args='-b 64 -ub 64'",
    )
    add("--vllm", type=Path, metavar="BINARY", help="a peer: the `vllm` command of a CPU build")
    add("--vllm-args", action="append", default=[], help="one more row of it, with these further options")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--workloads", nargs="+", choices=[*SPEED, *ACCEPTANCE], default=list(SPEED))
    which.add_argument(
        "--acceptance",
        dest="workloads",
        action="store_const",
        const=list(ACCEPTANCE),
        help="instead, answer every prompt greedily, and again at temperature 0.7 and top-p 0.9",
    )
    add("--rounds", type=int, help="3 by default, and 1 for --acceptance, whose tokens are seeded")
    add("--cores", type=int, nargs="+", default=sorted(os.sched_getaffinity(0))[:2], help="by default, two")
    add("--max-tokens", type=int, default=128, help="per reply")
    add("--idle-seconds", type=float, default=10, help="how long to watch an idle server")
    add("--output", type=Path, default=Path("build/benchmark.json"))
    arguments = parser.parse_args()
    if arguments.rounds is None:
        arguments.rounds = 1 if arguments.workloads == list(ACCEPTANCE) else 3
    if min(arguments.rounds, arguments.max_tokens - 1, arguments.idle_seconds) <= 0:
        parser.error("--rounds and --idle-seconds must be positive, and --max-tokens at least 2")
    if not set(arguments.cores) <= os.sched_getaffinity(0):
        parser.error(f"--cores must be among {sorted(os.sched_getaffinity(0))}")
    if (arguments.llama_args and not arguments.llama_server) or (arguments.vllm_args and not arguments.vllm):
        parser.error("--llama-args needs --llama-server, and --vllm-args needs --vllm")
    for peer in (arguments.llama_server, arguments.vllm):
        if peer and not os.access(peer, os.X_OK):
            parser.error(f"{peer} is not a program")
    return arguments


def _servers(arguments: argparse.Namespace, scratch: Path) -> Iterator[Server]:
    ours = [PdServe(arguments.manifest, variant, arguments.set) for variant in arguments.variants]
    checkpoint, threads = ours[0].checkpoints.model, len(arguments.cores)
    if (arguments.llama_server or arguments.vllm) and any(
        each.spec.model.dtype != "bfloat16" for each in ours
    ):
        raise UserError("the peers run bfloat16 weights, so the manifest must too")
    if arguments.llama_server:
        weights = write_gguf(checkpoint, scratch, "BF16")
        for options in ["", *arguments.llama_args]:
            yield LlamaServer(arguments.llama_server, weights, threads, shlex.split(options))
        if any(each.spec.model.quantization == "int8" for each in ours):
            yield LlamaServer(arguments.llama_server, write_gguf(checkpoint, scratch, "Q8_0"), threads)
    if arguments.vllm:
        for options in ["", *arguments.vllm_args]:
            yield Vllm(arguments.vllm, checkpoint, arguments.cores, shlex.split(options))
    yield from ours


def _processor() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return match[1] if match else platform.machine()


def main() -> None:
    arguments = _parse_arguments()
    os.sched_setaffinity(0, arguments.cores)  # the servers inherit it, and share the cores with the client
    prompts = read_prompts(arguments.prompts)
    settings = Settings(prompts, arguments.workloads, arguments.max_tokens, arguments.idle_seconds)
    runs: list[dict[str, Any]] = []
    record = {"processor": _processor(), "arguments": vars(arguments), "runs": runs}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        servers = list(_servers(arguments, Path(scratch)))
        make_room({arguments.output: b'{\n "processor": '})
        for number in range(1, arguments.rounds + 1):
            for server in servers:
                print(f"round {number} of {arguments.rounds}: {server.name}", file=sys.stderr)
                runs.append({"server": server.name, "round": number} | measure(server, settings))
                arguments.output.write_text(json.dumps(record, indent=1, default=str))
    print(f"\n{record['processor']}, cores {arguments.cores}, medians of {arguments.rounds} round(s)")
    print_tables(runs, baselines=[LlamaServer.NAME, Vllm.NAME, f"{PdServe.NAME} off"])
    print(f"Every round's figures are in {arguments.output}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
