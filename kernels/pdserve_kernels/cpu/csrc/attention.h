// Paged attention with an online softmax. A task is a block of the queries that share a sequence and
// a KV head, numbered row * group + member, and it reads each key once for all of them.
//
// A key that a query cannot see gets a weight of exactly 0, and a tile of such keys rescales by
// exactly 1. So a query's bits do not depend on which others are in its block.
#pragma once
#include <math.h>

#include "attention_tile.h"

enum { QUERY_BLOCK = 16 * TILE_ROWS };

typedef struct {
  int64_t first, end;
} Span;

typedef struct {
  int64_t sequence, kv_head, first_query, queries;
  Span keys;  // those that any of its queries sees
} Block;

// Where the rows of one tile are. Those outside `span` repeat one within it, so that nothing
// unwritten is ever read.
typedef struct {
  int64_t start;
  Span span;  // counted from `start`
  const char *keys[KEY_TILE], *values[KEY_TILE];
} TileRows;

// One for each thread.
typedef struct {
  _Alignas(CACHE_LINE) float staged[KEY_TILE * MAX_HEAD_DIM];
  float queries[QUERY_BLOCK][MAX_HEAD_DIM], mixed[QUERY_BLOCK * MAX_HEAD_DIM];
  float scores[QUERY_BLOCK][KEY_TILE];
  vec total[QUERY_BLOCK];  // of the weights, lane by lane
  float peak[QUERY_BLOCK], rescale[QUERY_BLOCK];
  Span visible[QUERY_BLOCK];
  float widened[2][KEY_TILE][MAX_HEAD_DIM];  // a tile's FP8 keys and values
} Workspace;

typedef struct {
  const Attention *op;
  Workspace *workspaces;
  Block *blocks;
  int64_t count;
} AttentionJob;

static Span visible_keys(const Attention *op, int64_t sequence, int64_t row) {
  int64_t length = op->lengths[sequence], position = length - (op->row_starts[sequence + 1] - row);
  int64_t anchor = op->is_anchored ? position - (row - op->row_starts[sequence]) : position;
  return (Span){op->window ? max(0, anchor + 1 - op->window) : 0, op->is_causal ? position + 1 : length};
}

static void locate_in_ring(TileRows *tile, const Attention *op, Block block) {
  const Cache ring = op->cache;
  const int64_t row_bytes = ring.head_dim * ring.value_bytes, first_row = op->row_starts[block.sequence];
  const int64_t row_of_start = op->row_starts[block.sequence + 1] - op->lengths[block.sequence] + tile->start;
  const int64_t slot = op->page_table[block.sequence * op->table_stride] * ring.page_stride * ring.value_bytes;
  for (int64_t key = tile->span.first; key < tile->span.end; key++) {
    const bool is_staged = row_of_start + key >= first_row;
    const int64_t within = block.kv_head * ring.page_tokens + (tile->start + key) % ring.page_tokens;
    const int64_t staged = (row_of_start + key) * ring.kv_heads + block.kv_head;
    const int64_t at = is_staged ? staged * row_bytes : slot + within * row_bytes;
    tile->keys[key] = (is_staged ? op->staged_keys : ring.keys) + at;
    tile->values[key] = (is_staged ? op->staged_values : ring.values) + at;
  }
}

static void locate_in_pages(TileRows *tile, const Attention *op, Block block) {
  const Cache cache = op->cache;
  const Span span = tile->span;
  const int64_t row_bytes = cache.head_dim * cache.value_bytes, position = tile->start + span.first;
  const int32_t *page = op->page_table + block.sequence * op->table_stride + position / cache.page_tokens;
  for (int64_t key = span.first, offset = position % cache.page_tokens; key < span.end; page++, offset = 0) {
    int64_t at = *page * cache.page_stride * cache.value_bytes;
    at += (block.kv_head * cache.page_tokens + offset) * row_bytes;
    for (int64_t end = min(span.end, key + cache.page_tokens - offset); key < end; key++, at += row_bytes) {
      tile->keys[key] = cache.keys + at;
      tile->values[key] = cache.values + at;
    }
  }
}

// Finds the tile that holds `position`, the first that the block needs of it.
static void locate_tile(TileRows *tile, const Attention *op, Block block, int64_t position) {
  tile->start = position / KEY_TILE * KEY_TILE;
  const Span span = tile->span = (Span){position - tile->start, min(block.keys.end - tile->start, KEY_TILE)};
  (op->staged_keys ? locate_in_ring : locate_in_pages)(tile, op, block);
  for (int64_t key = span.end; key < span.first + KEY_TILE; key++) {
    tile->keys[key % KEY_TILE] = tile->keys[span.first];
    tile->values[key % KEY_TILE] = tile->values[span.first];
  }
}

// Widens a tile of an FP8 cache, and points its rows at the copies.
static void widen_tile(TileRows *tile, Workspace *w, int64_t head_dim) {
  for (int part = 0; part < 2; part++) {
    const char **rows = part ? tile->values : tile->keys;
    for (int64_t key = 0; key < KEY_TILE; key++) {
      for (int64_t i = 0; i < head_dim; i += LANES) {
        const uvec codes = vec_load_bytes((const uint8_t *)rows[key] + i);
        const vec values = vec_from_e4m3(codes);
        vec_store(&w->widened[part][key][i], vec_select((codes & 0x7F) == 0x7F, vec_splat(NAN), values));
      }
      rows[key] = (const char *)w->widened[part][key];
    }
  }
}

// Turns each query's scores into weights relative to its highest score so far.
static void soften(Workspace *w, int64_t queries, int64_t start) {
  for (int64_t q = 0; q < queries; q++) {
    int32_t first = w->visible[q].first - start, end = w->visible[q].end - start;
    if (first > 0 || end < KEY_TILE)
      for (int key = 0; key < KEY_TILE; key += LANES) {
        ivec is_visible = (vec_count_from(key) >= first) & (vec_count_from(key) < end);
        float *scores = &w->scores[q][key];
        vec_store(scores, vec_select(is_visible, vec_load(scores), vec_splat(-INFINITY)));
      }
    vec peaks = vec_splat(w->peak[q]);
    for (int key = 0; key < KEY_TILE; key += LANES) peaks = vec_max(vec_load(&w->scores[q][key]), peaks);
    float peak = vec_largest(peaks);
    w->rescale[q] = w->peak[q] - peak;
    w->peak[q] = peak;
  }
  for (int64_t q = 0; q < queries; q += LANES)
    vec_store(&w->rescale[q], vec_exp(vec_load_some(&w->rescale[q], queries - q, 0)));
  for (int64_t q = 0; q < queries; q++) {
    vec total = w->total[q] * w->rescale[q], peak = vec_splat(w->peak[q]);
    for (int key = 0; key < KEY_TILE; key += LANES) {
      vec weights = vec_exp(vec_load(&w->scores[q][key]) - peak);
      vec_store(&w->scores[q][key], weights);
      total += weights;
    }
    w->total[q] = total;
  }
}

// The next tile's keys arrive while this one's are scored, and its values while this one's are mixed.
static void attend_tile(Workspace *w, const Cache *cache, int64_t queries, const TileRows *tile,
                        const TileRows *next) {
  const int64_t head_dim = cache->head_dim, first = tile->span.first, end = tile->span.end;
  const int64_t row_bytes = head_dim * cache->value_bytes;
  int64_t first_lane = first / LANES * LANES, end_lane = round_up(end, LANES);
  stage_keys(w->staged, tile->keys, first_lane, end_lane, cache);
  Product scores = {.out = {&w->scores[0][first_lane], KEY_TILE},
                    .a = w->queries[0],
                    .rows = queries,
                    .depth = head_dim,
                    .width = end_lane - first_lane,
                    .staged = w->staged + first_lane,
                    .ahead = {next->keys, 0, row_bytes}};
  run_product(&scores, SCORES);
  soften(w, queries, tile->start);
  Product mix = {.out = {w->mixed, head_dim},
                 .a = &w->scores[0][first],
                 .rows = queries,
                 .depth = end - first,
                 .width = head_dim,
                 .rescale = w->rescale,
                 .values = tile->values + first,
                 .ahead = {next->values, 0, row_bytes}};
  run_product(&mix, cache->value_bytes == sizeof(bf16) ? MIX_BF16 : MIX_FLOAT32);
}

static int64_t row_of(const Attention *op, Block block, int64_t query) {
  return op->row_starts[block.sequence] + (block.first_query + query) / (op->heads / op->cache.kv_heads);
}

static int64_t head_number(const Attention *op, Block block, int64_t query) {
  int64_t group = op->heads / op->cache.kv_heads;
  return block.kv_head * group + (block.first_query + query) % group;
}

static float *head_of(const Attention *op, Rows rows, Block block, int64_t query) {
  int64_t head = head_number(op, block, query);
  return rows.data + row_of(op, block, query) * rows.stride + head * op->cache.head_dim;
}

static Block make_block(const Attention *op, int64_t sequence, int64_t kv_head, int64_t first,
                        int64_t count) {
  Block block = {.sequence = sequence, .kv_head = kv_head, .first_query = first, .queries = count};
  block.keys.first = visible_keys(op, sequence, row_of(op, block, 0)).first;
  block.keys.end = visible_keys(op, sequence, row_of(op, block, count - 1)).end;
  return block;
}

static void attention_task(const void *argument, int64_t index, int thread) {
  const AttentionJob *job = argument;
  const Attention *op = job->op;
  const Block block = job->blocks[index];
  const int64_t head_dim = op->cache.head_dim;
  const float scale = op->scale;
  Workspace *w = &job->workspaces[thread];

  memset(w->mixed, 0, block.queries * head_dim * sizeof(float));
  for (int64_t q = 0; q < block.queries; q++) {
    const float *query = head_of(op, op->queries, block, q);
    for (int64_t i = 0; i < head_dim; i += LANES) vec_store(&w->queries[q][i], vec_load(query + i) * scale);
    w->visible[q] = visible_keys(op, block.sequence, row_of(op, block, q));
    w->total[q] = (vec){0};
    w->peak[q] = -FLT_MAX;
  }

  Cache widened = op->cache;
  if (widened.value_bytes == 1) widened.value_bytes = sizeof(float);
  TileRows tiles[2], *tile = &tiles[0];
  locate_tile(tile, op, block, block.keys.first);
  for (bool is_last = false; !is_last;) {
    TileRows *next = &tiles[tile == &tiles[0]];
    is_last = tile->start + KEY_TILE >= block.keys.end;
    // After its last tile, this thread most likely goes on to the next block.
    const Block *next_block = &job->blocks[min(index + is_last, job->count - 1)];
    locate_tile(next, op, *next_block, is_last ? next_block->keys.first : tile->start + KEY_TILE);
    if (op->cache.value_bytes == 1) widen_tile(tile, w, head_dim);
    attend_tile(w, &widened, block.queries, tile, next);
    tile = next;
  }

  for (int64_t q = 0; q < block.queries; q++) {
    float total = vec_sum(w->total[q]);
    if (op->sinks) total += expf(op->sinks[head_number(op, block, q)] - w->peak[q]);
    float *out = head_of(op, op->out, block, q), inverse = 1 / total;
    const float *mixed = w->mixed + q * head_dim;
    int64_t dim = 0;
    for (; op->cache.value_bytes == sizeof(bf16) && dim + 2 * LANES <= head_dim; dim += 2 * LANES)
      unrolled_for (int i = 0; i < LANES; i++) {
        out[dim + 2 * i] = mixed[dim + i] * inverse;
        out[dim + 2 * i + 1] = mixed[dim + LANES + i] * inverse;
      }
    for (; dim < head_dim; dim++) out[dim] = mixed[dim] * inverse;
  }
}

static Status check_batch(const Attention *op) {
  if (op->row_starts[0] != 0 || op->row_starts[op->sequences] != op->rows) return BAD_BATCH;
  for (int64_t s = 0; s < op->sequences; s++) {
    int64_t rows = (int64_t)op->row_starts[s + 1] - op->row_starts[s];
    if (rows == 0) continue;
    int64_t end_page = op->staged_keys ? 1 : divide_up(op->lengths[s], op->cache.page_tokens);
    if (rows < 0 || rows > op->lengths[s] || end_page > op->table_width) return BAD_BATCH;
    int64_t first_page = op->staged_keys ? 0 : visible_keys(op, s, op->row_starts[s]).first / op->cache.page_tokens;
    const int32_t *pages = op->page_table + s * op->table_stride + first_page;
    if (!all_below(pages, end_page - first_page, op->cache.pages)) return BAD_INDEX;
  }
  return OK;
}

static Status attention(Pool *pool, const Attention *op) {
  Status status = check_batch(op);
  if (status != OK || !op->rows || !op->heads) return status;
  const int64_t kv_heads = op->cache.kv_heads, group = op->heads / kv_heads;

  // A few queries are cut into smaller blocks, so that the threads finish together.
  int64_t even_share = divide_up(op->rows * op->heads, 3 * pool_threads(pool));
  int64_t block_size = pool_threads(pool) == 1 ? QUERY_BLOCK : min(QUERY_BLOCK, round_up(even_share, 3));
  int64_t most_blocks = kv_heads * (op->sequences + op->rows * group / block_size);
  AttentionJob job = {.op = op};
  job.workspaces = pool_scratch(pool, pool_capacity(pool) * sizeof(Workspace) + most_blocks * sizeof(Block));
  if (!job.workspaces) return NO_MEMORY;
  job.blocks = (Block *)(job.workspaces + pool_capacity(pool));

  int64_t cost = 0;
  for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++)
    for (int64_t s = 0; s < op->sequences; s++) {
      int64_t queries = (op->row_starts[s + 1] - op->row_starts[s]) * group;
      for (int64_t first = 0; first < queries; first += block_size)
        job.blocks[job.count++] = make_block(op, s, kv_head, first, min(block_size, queries - first));
      cost += (queries + TILE_ROWS) * op->lengths[s] * op->cache.head_dim * 2;
    }
  pool_run(pool, attention_task, &job, job.count, cost);
  return OK;
}
