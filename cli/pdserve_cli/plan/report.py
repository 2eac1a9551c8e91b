"""Formats a plan as text."""

from collections.abc import Iterator

from pdserve_api.layout import StateLayout
from pdserve_cli.plan.hardware import memory_limit
from pdserve_cli.plan.sizes import Plan, RolePlan
from pdserve_tools.plan.profile import SCREENSHOT
from pdserve_worker.cache.sizing import GPU_RESERVE

_USUAL_REQUEST_TOKENS = 8192

Row = tuple[str, str]


def report(plan: Plan) -> str:
    model, footprint = plan.spec.model, plan.whole
    held, speculates = footprint.weights, plan.spec.speculation("decode").method not in (None, "ngram")
    parts = ", ".join(
        f"{kind} {_size(held[kind])}" for kind in ("experts", "matrices", "other") if held[kind]
    )
    rows = [
        ("weights", f"{_size(footprint.device_bytes)}{' with the draft' * speculates}: {parts}"),
        *_cache_rows(footprint.layout),
        ("context", f"{footprint.max_context:,} tokens"),
    ]
    if footprint.image_cost:
        image = footprint.image_cost(SCREENSHOT)
        tokens = f"{image.tokens:,} tokens, and the tower's time of about {image.tower_tokens:,} more"
        rows.append(("image of {} x {}".format(*SCREENSHOT), tokens))
    sections = [_table(f"{model.uri} ({model.architecture})", rows)]
    is_colocated = plan.spec.topology == "colocated"
    roles = [("colocated", plan.roles["decode"])] if is_colocated else list(plan.roles.items())
    sections += [_table(name, list(_role_rows(role, footprint.layout))) for name, role in roles]
    remarks = [f"warning: {text}" for name, role in roles for text in _warnings(name, role)]
    return "\n\n".join(sections + ["\n".join(remarks)] * bool(remarks))


def _cache_rows(layout: StateLayout) -> Iterator[Row]:
    tokens = layout.page_tokens
    per_token = sum(each.bytes_for(tokens) for each in layout.scoped(request=False)) / tokens
    yield (
        "cache per token",
        f"{per_token:,.0f} bytes, in pages of {tokens} tokens and {layout.page_bytes:,} bytes",
    )
    yield "cache per request", f"{_size(layout.slot_bytes)}, beside its pages"


def _role_rows(role: RolePlan, whole: StateLayout) -> Iterator[Row]:
    split, layout, host = role.workers.parallelism, role.rank.layout, role.table_bytes
    axes = ", ".join(f"{axis} {size}" for axis, size in split if size > 1)
    yield "ranks", f"{split.ranks}{f' ({axes})' * bool(axes)}, {_placement(role)}"
    yield "weights per rank", _size(role.rank.device_bytes)
    if (layout.page_bytes, layout.slot_bytes) != (whole.page_bytes, whole.slot_bytes):
        yield from ((f"{name} and rank", text) for name, text in _cache_rows(layout))
    if role.pool:
        pages, slots = role.pool
        yield (
            "cache per rank",
            f"{_size(role.cache_bytes(role.pool))} for {pages * layout.page_tokens:,} tokens",
        )
        context = role.rank.max_context
        fits = (
            f"{split.dp * min(slots, pages // layout.pages_for(tokens)):,} of {tokens:,} tokens"
            for tokens in sorted({min(_USUAL_REQUEST_TOKENS, context), context})
        )
        yield "requests that fit", f"{', or '.join(fits)}; at most {split.dp * slots:,} at once"
    elif role.memory:
        yield "requests that fit", "none"
    else:
        yield (
            "GPU memory needed",
            f"{_size(role.needed_bytes / (1 - GPU_RESERVE))} each; give --gpu-memory to size the cache",
        )
    if role.tier:
        pages, snapshots = (split.dp * count for count in role.tier)
        held = f"{pages * layout.page_tokens:,} tokens" + f" and {snapshots:,} snapshots" * bool(snapshots)
        yield "host tier", f"{_size(role.tier_bytes)} for {held}"
    tables = [f"{_size(host)} of tables, which a pod's ranks share"] if host else []
    if not role.on_gpus:
        cache = role.cache_bytes(role.pool) if role.pool else role.needed_bytes - role.rank.device_bytes
        tables.insert(0, f"{_size(role.rank.device_bytes + cache)} per rank")
    if role.tier:
        tables.append(f"{_size(role.tier_bytes / role.workers.nodes)} of the tier per pod")
    yield "host memory", ", and ".join(tables) or "no weights or cache"


def _placement(role: RolePlan) -> str:
    if role.on_gpus:
        return f"each on one {role.gpu.name} of {_size(role.gpu.memory)}" if role.gpu else "each on one GPU"
    limit = memory_limit(role.workers)
    return f"on CPUs with {_size(limit)}" if limit else "on this machine's CPUs"


def _warnings(name: str, role: RolePlan) -> Iterator[str]:
    context, host = role.rank.max_context, role.table_bytes
    if role.memory is not None:
        reserve = int(role.gpu.memory * GPU_RESERVE) if role.gpu else 0
        room = role.memory.available + role.rank.device_bytes - reserve
        if role.needed_bytes > room or role.pool is None:
            tokens = role.workers.kv_cache_tokens or context
            yield (
                f"{name} does not fit: a rank's weights and a cache of {tokens:,} tokens take "
                f"{_size(role.needed_bytes)}, but it has {_size(room)}"
                + f" once {GPU_RESERVE:.0%} of its GPU is left for activations"
                * bool(reserve)
            )
        elif (tokens := role.pool.pages * role.rank.layout.page_tokens) < context:
            yield f"{name}'s cache limits a request to {tokens:,} tokens, below the context of {context:,}"
    if (limit := memory_limit(role.workers)) and limit < host:
        yield f"{name}'s memory limit of {_size(limit)} is below its tables, so it cannot load"
    elif limit and role.tier and limit < host + role.tier_bytes / role.workers.nodes:
        yield f"{name}'s memory limit of {_size(limit)} is below its tables and host tier together"


def _table(title: str, rows: list[Row]) -> str:
    width = max(len(name) for name, _ in rows)
    return "\n".join([title, *(f"  {name:{width}}  {text}" for name, text in rows)])


def _size(count: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 2**power:
            return f"{count / 2**power:,.1f} {unit}"
    return f"{count:,.0f} bytes"
