"""Paged attention for Hopper, in Gluon, the dialect of Triton that leaves the schedule to its author.

One warpgroup only loads keys and values, into a ring in shared memory. One or two others compute 64 lines
each. A tile's softmax runs while the tensor cores weigh the values of the tile before it.

A thread holds two rows of a warpgroup's 64. A *half* tile has 32 lines, which take only each thread's first.
The compiler then drops the arithmetic and the registers of the second, and a line keeps its bits.

FP8 keys enter the tensor cores as they are, and meet each query as two FP8 terms whose sum it is. FP8 values
could enter only transposed, and with FP8 weights, so the loading warpgroup widens them to float16.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from pdserve_kernels.cuda.triton.attention.paged_kernels import CHANGING, load_queries, make_way, store_lines
from pdserve_kernels.cuda.triton.attention.softmax import fold, visible_keys, weigh
from pdserve_kernels.cuda.triton.attention.work import keys_of_segment, keys_of_tile, read_item, turn, turns
from pdserve_kernels.cuda.triton.chain import wait_for_previous

LINES = gl.constexpr(64)  # of one warpgroup
_NO_LINE = gl.constexpr(1 << 20)
_READER_REGISTERS, _LOADER_REGISTERS = gl.constexpr(232), gl.constexpr(40)
_WIDENED_AT_ONCE = gl.constexpr(32)  # rows, which the loader's registers hold


@gluon.jit
def _ring(descriptor, dtype: gl.constexpr, stages: gl.constexpr, readers: gl.constexpr):
    """Tiles, and for each a barrier that says it is full and one that says it is free."""
    shape: gl.constexpr = [stages, descriptor.block_shape[0], descriptor.block_shape[1]]
    layout: gl.constexpr = descriptor.layout if dtype == descriptor.dtype else gl.NVMMASharedLayout(128, 16)
    tiles = gl.allocate_shared_memory(dtype, shape, layout)
    full = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=readers)
    return tiles, full, free


@gluon.jit
def _claim(ring, count):
    stages: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(count % stages), (count // stages & 1) ^ 1)
    return _tile(ring, count), ring[1].index(count % stages)


@gluon.jit
def _tile(ring, count):
    return ring[0].index(count % ring[0].shape[0])


@gluon.jit
def _take(ring, count):
    stages: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(count % stages), count // stages & 1)
    return _tile(ring, count)


@gluon.jit
def _release(ring, count):
    mbarrier.arrive(ring[2].index(count % ring[0].shape[0]), count=1)


@gluon.jit
def _copy(descriptor, row, ring, count):
    tile, full = _claim(ring, count)
    mbarrier.expect(full, descriptor.block_type.nbytes)
    tma.async_copy_global_to_shared(descriptor, [row, 0], full, tile)


@gluon.jit
def _copy_part(values, row, start, stop, ring, count):
    """Rows outside `[start, stop)` may hold NaN, which a weight of zero would not hide, so they become 0."""
    tile, full = _claim(ring, count)
    width: gl.constexpr = tile.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])
    key = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
    first = values + row.to(gl.int64) * width
    async_copy.async_copy_global_to_shared(
        tile, first + (key * width + column), (key >= start) & (key < stop)
    )
    async_copy.commit_group()
    async_copy.wait_group(0)
    hopper.fence_async_shared()
    mbarrier.arrive(full, count=1)


@gluon.jit
def _widen(narrow_ring, ring, count, bounds):
    """Moves a tile of FP8 values to the float16 ring. `bounds` has a byte each for `start` and `stop`."""
    narrow = _take(narrow_ring, count)
    tile, full = _claim(ring, count)
    width: gl.constexpr = tile.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])
    tile_keys: gl.constexpr = tile.shape[0]
    start, stop = bounds.to(gl.int32) >> 8 & 255, bounds.to(gl.int32) & 255
    for first in gl.static_range(0, tile_keys, _WIDENED_AT_ONCE):
        rows = narrow.slice(first, _WIDENED_AT_ONCE).load(layout).to(gl.float16)
        tile.slice(first, _WIDENED_AT_ONCE).store(rows)
    if stop - start < tile_keys:  # as in `_copy_part`
        for first in gl.static_range(0, tile_keys, _WIDENED_AT_ONCE):
            key = first + gl.arange(0, _WIDENED_AT_ONCE, gl.SliceLayout(1, layout))[:, None]
            part = tile.slice(first, _WIDENED_AT_ONCE)
            part.store(gl.where((key >= start) & (key < stop), part.load(layout), 0.0))
    hopper.fence_async_shared()
    mbarrier.arrive(full, count=1)
    _release(narrow_ring, count)


@gluon.jit
def _load(rings, cache, items, masking, shape: gl.constexpr):
    key_ring, value_ring = rings[0], rings[1]
    lag: gl.constexpr = key_ring[0].shape[0] - 1  # FP8 tiles that are on their way while one is widened
    bounds = gl.to_tensor(0).to(gl.int64)  # theirs, the newest lowest
    key_tiles, value_tiles, values, page_table, table_stride, page_rows = cache
    kv_heads: gl.constexpr = shape[0]
    group: gl.constexpr = shape[1]
    tile_lines: gl.constexpr = shape[3]
    spacing: gl.constexpr = shape[4]
    page_tokens: gl.constexpr = shape[2]
    window, causal, anchored = masking
    tile_keys: gl.constexpr = key_tiles.block_shape[0]
    count = 0
    for number in range(turns(gl.load(items) * kv_heads)):
        item, kv_head = read_item(items, turn(number) // kv_heads), turn(number) % kv_heads
        sequence, _, rows, length, first_line, first_segment, stop_segment, _ = item
        seen = keys_of_tile(rows, length, first_line, tile_lines, group, window, causal, anchored)
        low = keys_of_segment(first_segment, seen[0], seen[1], spacing, tile_keys)[0]
        high = keys_of_segment(stop_segment - 1, seen[0], seen[1], spacing, tile_keys)[1]
        pages = page_table + sequence.to(gl.int64) * table_stride
        page = gl.load(pages + low // page_tokens, low < high, 0)
        for key in range(low, high, tile_keys):
            row = page * page_rows + kv_head * page_tokens + key % page_tokens
            page = gl.load(pages + (key + tile_keys) // page_tokens, key + tile_keys < high, 0)
            _copy(key_tiles, row, key_ring, count)
            if len(rings) == 3:
                _copy(value_tiles, row, rings[2], count)
                bounds = (
                    bounds << 16 | gl.maximum(seen[0] - key, 0) << 8 | gl.minimum(length - key, tile_keys)
                )
                if count >= lag:
                    _widen(rings[2], value_ring, count - lag, bounds >> 16 * lag)
            elif (key >= seen[0]) & (key + tile_keys <= length):
                _copy(value_tiles, row, value_ring, count)
            else:
                _copy_part(values, row, seen[0] - key, length - key, value_ring, count)
            count += 1
    if len(rings) == 3:
        for left in range(gl.maximum(count - lag, 0), count):
            _widen(rings[2], value_ring, left, bounds >> 16 * (count - 1 - left))


@gluon.jit
def _in_fp8_terms(query):
    """Returns two terms that hold a bfloat16's bits, the smaller first, and each line's power of two."""
    query = query.to(gl.float32)
    exponent = gl.maximum(gl.max(gl.abs(query), 1).to(gl.int32, bitcast=True) >> 23, 32)
    query *= (261 - exponent << 23).to(gl.float32, bitcast=True)[:, None]  # the largest is now 128 to 256
    high = query.to(gl.float8e4nv)
    low = (query - high.to(gl.float32)).to(gl.float8e4nv)
    return (low, high), (exponent - 7 << 23).to(gl.float32, bitcast=True)


@gluon.jit
def _lines(layout: gl.constexpr, half: gl.constexpr):
    """The line in each of a warpgroup's rows. An unused row's is past every sequence."""
    row = gl.arange(0, LINES, layout)
    return gl.where(row & 8 == 0, row // 16 * 8 + row % 8, _NO_LINE) if half else row


@gluon.jit
def _where_used(used, unused, half: gl.constexpr):
    row = gl.arange(0, LINES, gl.SliceLayout(1, used.type.layout))
    return gl.where((row & 8 == 0)[:, None], used, unused) if half else used


@gluon.jit
def _score(terms, key_tile, layout: gl.constexpr):
    tile_keys: gl.constexpr = key_tile.shape[0]
    keys, scoring = key_tile.permute((1, 0)), gl.zeros([LINES, tile_keys], gl.float32, layout)
    for term in gl.static_range(len(terms)):
        scoring = hopper.warpgroup_mma(terms[term], keys, scoring, use_acc=term > 0, is_async=True)
    return scoring


@gluon.jit
def _masked(scores, first_key, lowest, beyond, seen, half: gl.constexpr):
    tile_keys: gl.constexpr = scores.shape[1]
    if (first_key < seen[2]) | (first_key + tile_keys > seen[3]):
        key = gl.arange(0, tile_keys, gl.SliceLayout(0, scores.type.layout))[None, :]
        is_seen = (key >= (lowest - first_key)[:, None]) & (key < (beyond - first_key)[:, None])
        scores = gl.where(is_seen, scores, -float("inf"))
    return _where_used(scores, 0.0, half)


@gluon.jit
def _segment(query, key_ring, value_ring, count, low, high, lowest, beyond, seen, scale, half: gl.constexpr):
    """One segment's online softmax. It has at least one tile."""
    tile_keys: gl.constexpr = key_ring[0].shape[1]
    head_dim: gl.constexpr = key_ring[0].shape[2]
    dtype: gl.constexpr = value_ring[0].dtype
    by_key: gl.constexpr = query[0].type.layout.parent
    by_column: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, head_dim, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, by_column, 2)
    by_line: gl.constexpr = gl.SliceLayout(1, by_column)
    peak = gl.full([LINES], -float("inf"), gl.float32, gl.SliceLayout(1, by_key))
    total = gl.zeros([LINES], gl.float32, gl.SliceLayout(1, by_key))
    mixed = gl.zeros([LINES, head_dim], gl.float32, by_column)

    scoring = _score(query, _take(key_ring, count), by_key)
    scores = hopper.warpgroup_mma_wait(0, deps=[scoring])
    _release(key_ring, count)
    scores = _masked(scores, low, lowest, beyond, seen, half)
    weights, decay, peak, total = weigh(scores, scale, peak, total)
    factors = gl.convert_layout(_where_used(weights, 0.0, half).to(dtype), operand)
    _take(value_ring, count)
    for key in range(low + tile_keys, high, tile_keys):
        key_tile, value_tile = _take(key_ring, count + 1), _tile(value_ring, count)
        scoring = _score(query, key_tile, by_key)
        mixing = hopper.warpgroup_mma(factors, value_tile, mixed, is_async=True)
        scores = hopper.warpgroup_mma_wait(1, deps=[scoring])
        _release(key_ring, count + 1)
        scores = _masked(scores, key, lowest, beyond, seen, half)
        weights, decay, peak, total = weigh(scores, scale, peak, total)
        # The assembler would wait for the product before the softmax, unless a branch lies between them.
        weights = hopper.warpgroup_mma_wait(1, deps=[_where_used(weights, 0.0, half)])
        _take(value_ring, count + 1)
        mixed, factors = hopper.warpgroup_mma_wait(0, deps=[mixing, factors])
        _release(value_ring, count)
        decayed = mixed * gl.convert_layout(decay, by_line, assert_trivial=True)[:, None]
        mixed = _where_used(decayed, mixed, half)
        factors = gl.convert_layout(_where_used(weights, 0.0, half).to(dtype), operand)
        count += 1
    mixing = hopper.warpgroup_mma(factors, _tile(value_ring, count), mixed, is_async=True)
    mixed, factors = hopper.warpgroup_mma_wait(0, deps=[mixing, factors])
    _release(value_ring, count)
    count += 1
    return (
        gl.convert_layout(peak, by_line, assert_trivial=True),
        gl.convert_layout(total, by_line, assert_trivial=True),
        mixed,
        count,
    )


@gluon.jit
def _put_by(folded, rooms, part: gl.constexpr):
    """The segments so far wait in shared memory, as only a half tile leaves registers for them."""
    if len(rooms):
        rooms[part].store(folded)
    return 0 if len(rooms) else _where_used(folded, 0.0, True)


@gluon.jit
def _compute(rings, rooms, part: gl.constexpr, inputs, outputs, items, masking, shape: gl.constexpr):
    key_ring, value_ring = rings[0], rings[1]
    queries, query_stride, scale = inputs
    kv_heads: gl.constexpr = shape[0]
    group: gl.constexpr = shape[1]
    tile_lines: gl.constexpr = shape[3]
    spacing: gl.constexpr = shape[4]
    half: gl.constexpr = tile_lines < LINES
    window, causal, anchored = masking
    tile_keys: gl.constexpr = key_ring[0].shape[1]
    head_dim: gl.constexpr = key_ring[0].shape[2]
    in_a_word: gl.constexpr = 32 // key_ring[0].dtype.primitive_bitwidth
    by_key: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tile_keys, 8 * in_a_word])
    by_column: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, head_dim, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, by_key, in_a_word)
    by_line: gl.constexpr = gl.SliceLayout(1, by_column)
    count = 0
    for number in range(turns(gl.load(items) * kv_heads)):
        item, kv_head = read_item(items, turn(number) // kv_heads), turn(number) % kv_heads
        _, first_row, rows, length, first_line, first_segment, stop_segment, _ = item
        seen = keys_of_tile(rows, length, first_line, tile_lines, group, window, causal, anchored)
        own_line = first_line + part * LINES
        query = load_queries(
            queries,
            query_stride,
            own_line + _lines(gl.SliceLayout(1, operand), half),
            gl.arange(0, head_dim, gl.SliceLayout(0, operand))[None, :],
            first_row,
            rows,
            kv_head,
            group,
            head_dim,
        )
        if len(rings) == 3:
            terms, power = _in_fp8_terms(query)
            own_scale = scale * gl.convert_layout(power, gl.SliceLayout(1, by_key))
        else:
            terms, own_scale = (query,), scale
        step = (own_line + _lines(gl.SliceLayout(1, by_key), half)) // group
        lowest, beyond = visible_keys(step, length - rows, length, window, causal, anchored)

        peak, total = (
            gl.full([LINES], -float("inf"), gl.float32, by_line),
            gl.zeros([LINES], gl.float32, by_line),
        )
        folded = _put_by(gl.zeros([LINES, head_dim], gl.float32, by_column), rooms, part)
        for segment in range(first_segment, stop_segment):
            low, high = keys_of_segment(segment, seen[0], seen[1], spacing, tile_keys)
            if low < high:
                part_peak, part_total, mixed, count = _segment(
                    terms, key_ring, value_ring, count, low, high, lowest, beyond, seen, own_scale, half
                )
                earlier = folded if half else rooms[part].load(by_column)
                peak, total, mixed = fold(peak, total, earlier, part_peak, part_total, mixed)
                folded = _put_by(mixed, rooms, part)
        line, column = (
            own_line + _lines(by_line, half),
            gl.arange(0, head_dim, gl.SliceLayout(0, by_column))[None, :],
        )
        store_lines(
            outputs,
            (peak, total, folded if half else rooms[part].load(by_column)),
            line,
            column,
            item,
            kv_head,
            kv_heads,
            group,
            head_dim,
        )


@gluon.jit(do_not_specialize=[*CHANGING, "page_rows"])
def hopper_attention_kernel(
    queries,
    key_tiles,
    value_tiles,
    values,
    result,
    parts,
    part_sums,
    items,
    sinks,
    page_table,
    query_stride,
    page_rows,  # from one page to the next, in rows of a head
    table_stride,
    most_segments,
    scale,
    window,
    causal,
    anchored,
    kv_heads: gl.constexpr,
    group: gl.constexpr,
    page_tokens: gl.constexpr,
    spacing: gl.constexpr,
    tile_lines: gl.constexpr,
    stages: gl.constexpr,
    chained: gl.constexpr,
):
    readers: gl.constexpr = max(1, tile_lines // LINES)
    head_dim: gl.constexpr = key_tiles.block_shape[1]
    dtype: gl.constexpr = key_tiles.dtype
    key_ring = _ring(key_tiles, dtype, stages, readers)
    if dtype == gl.float8e4nv:
        wide_ring = _ring(value_tiles, gl.float16, 2 if tile_lines == LINES else 3, readers)
        rings = (key_ring, wide_ring, _ring(value_tiles, dtype, stages, 1))
    else:
        rings = (key_ring, _ring(value_tiles, dtype, stages, readers))  # type: ignore[assignment]
    rooms = ()
    for _ in gl.static_range(tile_lines // LINES):
        rooms += (gl.allocate_shared_memory(gl.float32, [LINES, head_dim], gl.NVMMASharedLayout(128, 32)),)  # type: ignore[assignment]
    hopper.fence_async_shared()
    wait_for_previous(chained)
    make_way(items, kv_heads, head_dim, chained)
    masking = (window, causal, anchored)
    inputs = (queries, query_stride, scale)
    if sinks is None:
        outputs = (result, parts, part_sums, most_segments)
    else:
        outputs = (result, parts, part_sums, most_segments, sinks)  # type: ignore[assignment]
    cache = (key_tiles, value_tiles, values, page_table, table_stride, page_rows)
    shape: gl.constexpr = (kv_heads, group, page_tokens, tile_lines, spacing)
    if readers == 1:
        gl.warp_specialize(
            [
                (_compute, (rings, rooms, 0, inputs, outputs, items, masking, shape)),
                (_load, (rings, cache, items, masking, shape)),
            ],
            [4],
            [_LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (rings, rooms, 0, inputs, outputs, items, masking, shape)),
                (_compute, (rings, rooms, 1, inputs, outputs, items, masking, shape)),
                (_load, (rings, cache, items, masking, shape)),
            ],
            [4, 4],
            [_READER_REGISTERS, _LOADER_REGISTERS],
        )
