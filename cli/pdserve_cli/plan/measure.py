"""Serves a manifest in each topology, and writes its profile."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
import uvloop
from msgspec import structs

from pdserve_api.errors import UserError
from pdserve_api.keys import client_api_key
from pdserve_api.manifest import load_manifest
from pdserve_api.spec import Topology
from pdserve_cli.endpoint import Endpoint
from pdserve_cli.outputs import earlier_results, make_room
from pdserve_cli.plan.hardware import Gpu, known_gpu, named_gpu
from pdserve_cli.plan.setups import model_shape, sent_chunk_tokens, worker_size
from pdserve_cli.plan.sizes import Plan, plan_deployment
from pdserve_cli.served import served, up_command
from pdserve_tools.plan import probes
from pdserve_tools.plan.client import Client
from pdserve_tools.plan.profile import FILE_START, TOPOLOGIES, Profile
from pdserve_worker.system.cores import usable_cores

# One worker of each role, without speculation: random prompts would show none of its gain.
PLAIN = [
    f"{field}=null"
    for field in (
        *("speculative", "prefill.speculative", "decode.speculative"),
        *("autoscaling", "prefill.replicas", "decode.replicas"),
    )
]
_UP_OPTIONS: dict[Topology, list[str]] = {
    "colocated": ["--colocated"],
    "paired": ["--set=topology=paired", "--set=prefill.podTemplate=null"],
    "split": ["--set=topology=split"],
}
# A split fleet's pods cannot see each other's GPUs, as workers on this machine would.
_UP_PREFIXES: dict[Topology, list[str]] = {"split": ["env", "PDSERVE_HANDOFF=backend"]}


def read_topologies(options: Sequence[str]) -> dict[Topology, str | None]:
    """Returns each topology's URL, or None if it is to be started here. Colocated comes first."""
    given = {name: url for option in options for name, _, url in [option.partition("=")]}
    if len(given) < len(options) or "colocated" not in given or given.keys() - set(TOPOLOGIES):
        raise UserError("--measure takes colocated, and perhaps split and paired, each once")
    return {name: Endpoint(given[name]).url if given[name] else None for name in TOPOLOGIES if name in given}


def write_profile(
    manifest: Path,
    overrides: Sequence[str],
    urls: Mapping[Topology, str | None],
    card: str | None,
    gpu_gib: float | None,
    output: Path,
    *,
    one_round: bool = False,
) -> Profile:
    """The file is written after each topology, so one that fails loses nothing of the others.

    `one_round` is for a caller that joins several profiles.
    """
    if card is None and any(urls.values()):
        raise UserError("with a URL, --card must name the deployment's GPU, or be cpu")
    earlier_results({output: FILE_START})
    if output.is_dir() or not os.access(output.absolute().parent, os.W_OK):
        raise UserError(f"cannot write {output}: it must be a file in a folder that you can write to")
    overrides = [*overrides, *PLAIN]
    if (spec := load_manifest(manifest, overrides).spec).topology == "colocated":
        both = spec.decode.model_copy(update={"max_batch_tokens": spec.prefill.max_batch_tokens})
        overrides += ["topology=split", f"prefill={both.model_dump_json(exclude_defaults=True)}"]
    gpu = (
        _local_gpu(manifest, overrides)
        if card is None
        else None
        if card == "cpu"
        else known_gpu(card, gpu_gib)
    )
    plan, profile = plan_deployment(manifest, overrides, gpu_gib, gpu), None
    if not gpu and any(role.on_gpus for role in plan.roles.values()):
        raise UserError("the manifest or --gpu-memory asks for GPUs, but this profile would be of a CPU")
    for topology, given in urls.items():
        print(f"Measuring {topology}", file=sys.stderr, flush=True)
        with contextlib.nullcontext(given) if given else _served(manifest, overrides, topology) as url:
            if profile is None:
                name = gpu.name if gpu else "a CPU" if given else f"a CPU with {usable_cores()} cores"
                profile = uvloop.run(_measure_colocated(url, plan, name, one_round=one_round))
                make_room({output: FILE_START})
            else:
                profile = uvloop.run(_add_handoff(url, plan, profile, topology, one_round=one_round))
            output.write_bytes(profile.encode())
    assert profile is not None
    return profile


async def _measure_colocated(url: str, plan: Plan, card: str, *, one_round: bool) -> Profile:
    size, gpu = worker_size(plan, "colocated"), plan.roles["decode"].gpu
    async with Client.open(url, client_api_key()) as client:
        await probes.check_deployment(client, "colocated")
        round_trip = await probes.time_round_trip(client)
        prompts = await probes.time_prompts(client, 2 * size.chunk_tokens, [], one_round=one_round)
        decode, mixed = await probes.time_steps(client, size, on_gpu=gpu is not None, one_round=one_round)
        return Profile(
            profile=1,
            card=card,
            gpu_bytes=gpu.memory if gpu else 0,
            model=model_shape(plan),
            round_trip=round_trip,
            chunk_tokens=size.chunk_tokens,
            prompts={"colocated": prompts},
            decode=decode,
            long_decode=await probes.time_long_step(client, size, on_gpu=gpu is not None),
            mixed=mixed,
            screenshot=await probes.time_screenshot(client) if plan.whole.image_cost else None,
        )


async def _add_handoff(
    url: str, plan: Plan, profile: Profile, topology: Topology, *, one_round: bool
) -> Profile:
    """Its prompts are of one chunk, so that their transfers do not overlap with their steps."""
    async with Client.open(url, client_api_key()) as client:
        prefill_urls = await probes.check_deployment(client, topology)
        longest, bursts = sent_chunk_tokens(plan, topology), dict(profile.bursts)
        prompts = await probes.time_prompts(client, longest, prefill_urls, one_round=one_round)
        if profile.gpu_bytes:  # a CPU's step varies by more than a write takes
            bursts[topology] = await probes.time_burst(client, prompts[-1].tokens)
    return structs.replace(profile, prompts=profile.prompts | {topology: prompts}, bursts=bursts)


def _local_gpu(manifest: Path, overrides: Sequence[str]) -> Gpu | None:
    spec = load_manifest(manifest, overrides).spec
    if spec.device == "cpu" or spec.model.quantization == "int8" or not torch.cuda.is_available():
        return None
    card = torch.cuda.get_device_properties(0)
    return named_gpu(card.name) or Gpu(card.name, card.total_memory)


def topology_command(manifest: Path, overrides: Sequence[str], topology: Topology, port: int) -> list[str]:
    return [*_UP_PREFIXES.get(topology, ()), *up_command(manifest, overrides, port), *_UP_OPTIONS[topology]]


@contextlib.contextmanager
def _served(manifest: Path, overrides: Sequence[str], topology: Topology) -> Iterator[str]:
    command = topology_command(manifest, overrides, topology, port=0)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        served(command, log, f"the {topology} deployment") as url,
    ):
        yield url
