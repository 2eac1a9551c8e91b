"""Loads everything that a worker needs before it can serve."""

import logging
import os
import secrets
import socket
import time
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from pdserve_api.attention_backends import device_capability, select_backend
from pdserve_api.errors import UserError
from pdserve_api.hub import commit_of, fetch_checkpoint
from pdserve_api.identity import Compatibility, ModelIdentity
from pdserve_api.launch import POD_IP_VARIABLE, WorkerLaunch
from pdserve_api.layout import Component, StateLayout, default_page_size, whole_layout
from pdserve_api.pin import Pin
from pdserve_api.wire import TokenizerFiles, WorkerInfo
from pdserve_kernels.select import KernelError, load_ops
from pdserve_worker.cache.pool import Pool
from pdserve_worker.cache.prefixes import plan_caching
from pdserve_worker.cache.sizing import PoolSize, measure_memory, stream_workspace
from pdserve_worker.checkpoint.compiler import hash_compiler_meanwhile
from pdserve_worker.checkpoint.reader import Checkpoint
from pdserve_worker.checkpoint.tokenizer_files import (
    read_tokenizer_files,
    read_tokenizer_files_meanwhile,
    with_template,
)
from pdserve_worker.distributed.mesh import ONE_RANK, Mesh
from pdserve_worker.distributed.ops import sharded
from pdserve_worker.engine.adapter_bank import AdapterBank
from pdserve_worker.engine.allocators import build_allocators
from pdserve_worker.engine.assemble import with_vision
from pdserve_worker.engine.batch_limits import batch_limits, turn_tokens
from pdserve_worker.engine.calibration import measure_step_costs, warm_up
from pdserve_worker.engine.engine import Engine, verify_width
from pdserve_worker.engine.image_checks import processor_fingerprint
from pdserve_worker.engine.pinning import at_pinned_commits, check_first_release_pin, check_pinned, read_pin
from pdserve_worker.engine.pool_size import worker_pool_size
from pdserve_worker.engine.preflight import check_architecture, check_before_download
from pdserve_worker.engine.worker import RankLayout, Worker
from pdserve_worker.models import family_of, load_model
from pdserve_worker.models.layers.weights import Fp8
from pdserve_worker.runner.grammar import Grammars
from pdserve_worker.runner.shapes import Replay
from pdserve_worker.speculation import load_draft
from pdserve_worker.speculation.interface import Draft, Target
from pdserve_worker.speculation.policy import AdaptivePolicy
from pdserve_worker.system.cores import Cores, usable_cores
from pdserve_worker.system.device import select_device, sharers, wait_for
from pdserve_worker.system.startup import end_phase

POISON_VARIABLE = "PDSERVE_POISON_PAGES"

_log = logging.getLogger(__name__)


class _Share(NamedTuple):
    """What each rank tells the others once it has loaded its part."""

    group: int
    components: tuple[Component, ...]
    weights: str
    draft_weights: str | None


def load_worker(launch: WorkerLaunch, mesh: Mesh = ONE_RANK) -> Worker:
    """Every rank of `mesh` must call it."""
    started = time.monotonic()
    torch.set_num_threads(1)  # the ops have their own threads
    cores = Cores(
        max(1, min(mesh.world.exchange(usable_cores(), int)) // launch.ranks.per_node), launch.cores
    )
    launch = at_pinned_commits(launch, pin := read_pin())
    _log.info("loading %s", launch.model)
    check_before_download(launch)
    device = select_device(launch.device, mesh.world.rank % launch.ranks.per_node, launch.ranks_before)
    folder = fetch_checkpoint(launch.model, launch.revision)
    reading = read_tokenizer_files_meanwhile(folder) if device.type == "cuda" else None  # its cores are idle
    target = _load_target(launch, mesh, folder, device)
    check_pinned(pin, "weights", target.checkpoint.fingerprint(), launch.model)
    if mesh.world.rank == 0:
        check_first_release_pin(pin, "weights", launch.model, target.checkpoint.folder)
    tokenizer = with_template(reading() if reading else read_tokenizer_files(folder), launch.chat_template)
    check_pinned(pin, "tokenizer", tokenizer.fingerprint, launch.model)
    end_phase("tokenizer")
    draft, draft_commit = _load_draft(launch, target, pin)
    shares = _exchange_shares(launch, target, draft)
    end_phase("draft")
    on_gpu = target.ops.device.type == "cuda"
    compatibility = _compatibility(
        launch, shares, tokenizer, draft, processor_fingerprint(target.vision), on_gpu=on_gpu
    )
    page_size = compatibility.layout.page_tokens  # even on a stage that lacks the largest ratio
    ranks = [RankLayout(group, StateLayout(page_size=page_size, components=own)) for group, own, *_ in shares]
    limits = batch_limits(launch, verify_width(draft), on_gpu=target.ops.device.type != "cpu")
    pool = _pool(launch, target, ranks[mesh.world.rank].layout, draft, cores, limits.streams)
    weight_bytes = target.checkpoint.size // mesh.world.size
    limits = limits._replace(turn_tokens=turn_tokens(pool.layout, pool.tokens, weight_bytes, on_gpu=on_gpu))
    end_phase("cache")
    grammars = Grammars(tokenizer)
    end_phase("grammars")
    engine = _engine(launch, target, draft, pool, cores, grammars, limits.chunk_tokens)
    end_phase("warm-up")
    if os.environ.get(POISON_VARIABLE) == "1":
        pool.poison_all()
        wait_for(target.ops.device)
    caching = plan_caching(launch, compatibility, pool, target.model.max_context)
    allocators, host_pool = build_allocators(launch, pool, caching, mesh)
    info = WorkerInfo(
        role=launch.role,
        pid=os.getpid(),
        pod=socket.gethostname() if POD_IP_VARIABLE in os.environ else "",
        served_name=launch.served_name,
        aliases=launch.aliases,
        partner_port=launch.partner_port,
        incarnation=secrets.token_hex(8),
        compatibility=compatibility,
        vocab_size=target.model.vocab_size,
        max_context=target.model.max_context,
        pool_tokens=pool.tokens,
        prefix_tokens=sum(each.most_cached for each in allocators) * page_size,
        needs_snapshots=caching.snapshots > 0,
        image_processor=target.vision.processor if target.vision else None,
        commit=commit_of(launch.model, target.checkpoint.folder),
        draft_commit=draft_commit,
    )
    _log.info(
        "loaded in %.1f s: %s kernels on %s, %d graphs, a cache of %d tokens for %d streams",
        *(time.monotonic() - started, target.ops.name, target.ops.device, engine.runner.graphs.count),
        *(pool.tokens, engine.limits.running),
    )
    end_phase("cache")
    adapters = AdapterBank(target.model, target.ops, launch.adapter_mib)
    return Worker(info, tokenizer, limits, engine, pool, allocators, cores, mesh, ranks, adapters, host_pool)


def _load_target(launch: WorkerLaunch, mesh: Mesh, folder: Path, device: torch.device) -> Target:
    gpu = device if device.type == "cuda" else None
    checkpoint = Checkpoint(folder, launch.ranks.per_node, gpu)
    end_phase("files")
    check_architecture(launch, checkpoint.config)
    needs = family_of(checkpoint).attention_needs | {device_capability(device.type)}
    kernels = os.environ.get("PDSERVE_KERNELS") or select_backend(needs)
    try:
        dtype = torch.int8 if launch.quantization == "int8" else getattr(torch, launch.dtype)
        ops = sharded(load_ops(kernels, device, dtype), mesh)
        if gpu and kernels == "triton":
            hash_compiler_meanwhile()
        end_phase("kernels")
        model = load_model(
            checkpoint,
            ops,
            launch.dtype,
            launch.max_context,
            cache_rounding=launch.cache_rounding,
            mesh=mesh,
            fp8=Fp8.of(launch),
        )
        target = with_vision(Target(model, checkpoint, ops, launch.dtype, mesh), launch.role)
    except KernelError as error:
        raise UserError(str(error)) from None
    end_phase("weights")
    checkpoint.hash_tensors(mesh.world)
    end_phase("fingerprint")
    return target


def _load_draft(launch: WorkerLaunch, target: Target, pin: Pin | None) -> tuple[Draft | None, str | None]:
    """Returns the draft, and its commit if it comes from the hub."""
    if (speculation := launch.speculation) is None:
        return None, None
    if (uri := speculation.draft) is None:
        return load_draft(speculation, target), None
    folder = fetch_checkpoint(uri)
    draft = load_draft(replace(speculation, draft=str(folder)), target)
    check_pinned(pin, "draft_weights", draft.fingerprint, uri)
    check_first_release_pin(pin, "draft_weights", uri, folder)
    return draft, commit_of(uri, folder)


def _exchange_shares(launch: WorkerLaunch, target: Target, draft: Draft | None) -> list[_Share]:
    mesh, components = target.mesh, target.model.components + (draft.components if draft else ())
    target.checkpoint.check_unchanged()  # a built-in draft is read after the fingerprint is taken
    draft_weights = draft.fingerprint if draft else None
    own = _Share(mesh.data.rank, components, target.checkpoint.fingerprint(), draft_weights)
    shares = mesh.world.exchange(own, _Share)
    if len({(share.weights, share.draft_weights) for share in shares}) > 1:
        raise UserError(f"this worker's nodes have different files for {launch.model} or its draft")
    return shares


def _pool(
    launch: WorkerLaunch,
    target: Target,
    layout: StateLayout,
    draft: Draft | None,
    cores: Cores,
    requests: int,
) -> Pool:
    device, context = target.ops.device, target.model.max_context
    on_gpu, hosted = device.type == "cuda", cores.workers * launch.ranks.per_node
    workers = sharers(device, launch.machine_ranks) if on_gpu else hosted
    memory = measure_memory(device, workers=workers, requests=requests)
    sizes = target.model.hidden_size, target.model.vocab_size, context
    workspace = stream_workspace(layout, verify_width(draft), *sizes) if on_gpu else None
    own = worker_pool_size(launch, layout, memory, context, requests, workspace)
    pages, slots = map(min, zip(*target.mesh.world.exchange(own, PoolSize), strict=True))
    return Pool(layout, pages, device, slots)


def _engine(
    launch: WorkerLaunch,
    target: Target,
    draft: Draft | None,
    pool: Pool,
    cores: Cores,
    grammars: Grammars,
    chunk_tokens: int,
) -> Engine:
    replay, mesh = _replay(launch, target), target.mesh
    is_sparse = "sparse" in family_of(target.checkpoint).attention_needs
    parts = target.model, draft, target.ops, pool, chunk_tokens, replay, mesh, grammars
    engine = Engine(*parts, role=launch.role, is_sparse=is_sparse, vision=target.vision)
    if target.ops.device.type == "cuda":
        try:
            warm_up(engine, pool)
        except KernelError as error:
            raise UserError(str(error)) from None
    if launch.speculation and launch.speculation.verify == "adaptive" and launch.role != "prefill":
        costs = {
            threads: measure_step_costs(engine, pool, mesh, threads) for threads in sorted(cores.extremes)
        }
        engine.speculator.policy = AdaptivePolicy(costs, sees_proposals=not engine.overlaps)
    return engine


def _replay(launch: WorkerLaunch, target: Target) -> Replay:
    if not launch.replay:
        return "off"
    if launch.pad_batches or target.ops.pads_batches:
        return "padded"
    return "exact" if launch.ranks.count == 1 else "off"


def _compatibility(
    launch: WorkerLaunch,
    shares: list[_Share],
    tokenizer: TokenizerFiles,
    draft: Draft | None,
    images: str,
    *,
    on_gpu: bool,
) -> Compatibility:
    page_size = launch.page_size or default_page_size(on_gpu=on_gpu)
    method = launch.speculation.method if launch.speculation else None
    return Compatibility(
        model=ModelIdentity(
            weights=shares[0].weights,
            tokenizer=tokenizer.fingerprint,
            dtype=launch.dtype,
            quantization=launch.quantization,
            cache_dtype=launch.cache_dtype,
            images=images,
        ),
        layout=whole_layout(page_size, (part for share in shares for part in share.components)),
        transfer_backend=launch.transfer_backend,
        transfer_protocol=launch.transfer_protocol,
        speculative_method=method,
        draft_weights=draft.fingerprint if draft else None,
        dspark_block_size=draft.block_size if draft and method == "dspark" else None,
    )
