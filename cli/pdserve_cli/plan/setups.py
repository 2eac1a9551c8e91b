"""Joins a manifest's memory plan and a profile into what the simulation needs."""

import math
from dataclasses import replace

from pdserve_api.errors import UserError
from pdserve_api.spec import ROLES, RoleName, Topology
from pdserve_api.wire import Role
from pdserve_cli.plan.question import Question
from pdserve_cli.plan.sizes import Plan, launch_of
from pdserve_tools.plan.costs import Costs, Handoff, tower_seconds
from pdserve_tools.plan.fleet import Counts, Setup
from pdserve_tools.plan.profile import SCREENSHOT, ModelShape, Profile, shipped_profiles
from pdserve_tools.plan.schedulers import WorkerSize
from pdserve_tools.plan.traffic import Images, Lengths, Traffic
from pdserve_worker.engine.batch_limits import batch_limits, staged_chunk_tokens
from pdserve_worker.scheduling.images import COST_MARGIN

_MEASURE = "measure one with `pdserve profile`, and give it as --profile"


def model_shape(plan: Plan) -> ModelShape:
    model = plan.spec.model
    prefill, decode = (
        {axis: size for axis, size in plan.spec.workers(role).parallelism if size > 1} for role in ROLES
    )
    return ModelShape(
        model.architecture, model.quantization or model.dtype, plan.whole.target_bytes, prefill, decode
    )


def choose_profile(plan: Plan, given: Profile | None) -> Profile:
    """Returns `given` if it suits the plan, or else the shipped profile of the plan's card and model."""
    shape, gpu = model_shape(plan), plan.roles["decode"].gpu
    if given:
        if not given.model.matches(shape):
            raise UserError(f"the profile is of {given.model}, but the manifest has {shape}; {_MEASURE}")
        if not given.gpu_bytes and any(role.on_gpus for role in plan.roles.values()):
            raise UserError(f"the profile is of a CPU, but this plan is for GPUs; {_MEASURE}")
        return given
    if gpu != plan.roles["prefill"].gpu:
        raise UserError("the roles select different cards, and a fleet is planned for one; give --card")
    shipped = shipped_profiles()
    for profile in shipped:
        if gpu and profile.card == gpu.name and profile.model.matches(shape):
            return profile
    card = f"the {gpu.name}" if gpu else "an unnamed card"
    others = "".join(f". One is shipped for {each.model} with --card {each.card}" for each in shipped)
    raise UserError(f"no profile is shipped for {shape} on {card}; {_MEASURE}{others}")


def worker_size(plan: Plan, role: Role) -> WorkerSize:
    """The groups of a worker with DP attention count as one, with all their pages."""
    name: RoleName = "prefill" if role == "prefill" else "decode"
    own = plan.roles[name]
    if own.pool is None:
        raise UserError(f"{name} has no room for a cache, or its GPU's memory is not known")
    limits = batch_limits(launch_of(plan.spec, role), own.rank.verify_width, on_gpu=own.on_gpus)
    groups = own.workers.parallelism.dp
    return WorkerSize(
        pages=groups * own.pool.pages,
        page_tokens=own.rank.layout.page_tokens,
        streams=groups * min(own.pool.slots, limits.streams),
        chunk_tokens=limits.chunk_tokens,
        mixed_chunk_tokens=limits.mixed_chunk_tokens,
        prefix_cache=plan.spec.kv_cache.prefix_cache,
        steps_in_flight=2 if own.on_gpus or own.workers.parallelism.stage_ranks > 1 else 1,
    )


def sent_chunk_tokens(plan: Plan, topology: Topology) -> int:
    """The most rows that prefill computes before it hands any over."""
    tokens = worker_size(plan, "prefill").chunk_tokens
    is_staged = topology == "split" and plan.spec.transfer.protocol == "tcp"
    return staged_chunk_tokens(plan.roles["prefill"].rank.layout, tokens) if is_staged else tokens


def setup_of(plan: Plan, profile: Profile, topology: Topology, handoff_gbps: float | None = None) -> Setup:
    """`handoff_gbps` stands for the measured handoff."""
    handoff = None
    if handoff_gbps:
        layouts, rate = [role.rank.layout for role in plan.roles.values()], handoff_gbps * 1e9
        handoff = Handoff(
            max(each.slot_bytes for each in layouts) / rate,
            max(each.page_bytes / each.page_tokens for each in layouts) / rate,
        )
    decode = worker_size(plan, "colocated" if topology == "colocated" else "decode")
    prefill = decode if topology == "colocated" else worker_size(plan, "prefill")
    if topology != "colocated" and not handoff:
        prefill = prefill._replace(chunk_tokens=sent_chunk_tokens(plan, topology))
    ranks = Counts(*(plan.spec.workers(role).parallelism.ranks for role in ROLES))
    return Setup(topology, Costs(profile, topology, handoff), prefill, decode, ranks)


def traffic_of(plan: Plan, profile: Profile, question: Question, topology: Topology) -> Traffic:
    """Adds the images to the prompts. The tower's time is a screenshot's, scaled by its arithmetic."""
    if not (count := question.images):
        return question.traffic
    if plan.whole.image_cost is None:
        raise UserError(f"--images does not apply, because {plan.spec.model.uri} reads no images")
    if profile.screenshot is None:
        raise UserError(f"the profile has no time for an image; {_MEASURE}")
    image, measured = plan.whole.image_cost(question.image_size), plan.whole.image_cost(SCREENSHOT)
    split = plan.spec.workers("decode" if topology == "colocated" else "prefill").parallelism
    cost = math.ceil(COST_MARGIN * image.tower_tokens * split.ranks / split.dp)
    seconds = tower_seconds(profile, profile.screenshot) * image.tower_tokens / measured.tower_tokens
    prompt = Lengths(*(tokens + count * image.tokens for tokens in question.traffic.prompt))
    return question.traffic._replace(
        prompt=prompt, images=Images(count, image.tokens, cost, seconds, image.is_whole)
    )


def with_max_batch_tokens(plan: Plan, colocated: Setup, tokens: int) -> Setup:
    """The setup that the manifest would give with that `prefill.maxBatchTokens`."""
    prefill = plan.spec.prefill.model_copy(update={"max_batch_tokens": tokens})
    size = worker_size(replace(plan, spec=plan.spec.model_copy(update={"prefill": prefill})), "colocated")
    return colocated._replace(prefill=size, decode=size)
