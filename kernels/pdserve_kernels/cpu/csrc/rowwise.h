// rms_norm and rope_and_cache. A task is one row.
#pragma once

enum { ROWWISE_COST = 8 };  // of one value, in a matmul's multiply-adds

static void normalise(float *out, const float *x, int64_t width, Norm norm) {
  vec squares = {0};
  for (int64_t i = 0; i < width; i += LANES) {
    vec value = vec_load_some(x + i, width - i, 0);
    squares = vec_fma(value, value, squares);
  }
  float scale = 1 / sqrt((double)vec_sum(squares) / width + norm.eps);
  for (int64_t i = 0; i < width; i++) out[i] = x[i] * scale * norm.weight[i];
}

static void rms_norm_task(const void *job, int64_t row, int thread) {
  const RmsNorm *op = job;
  normalise(op->out.data + row * op->out.stride, op->x.data + row * op->x.stride, op->width, op->norm);
}

static Status rms_norm(Pool *pool, const RmsNorm *op) {
  pool_run(pool, rms_norm_task, op, op->rows, op->rows * op->width * ROWWISE_COST);
  return OK;
}

static void rotate_head(float *restrict out, const float *head, const float *angles,
                        const RopeAndCache *op, Norm norm) {
  const int64_t head_dim = op->cache.head_dim, half = op->rotated / 2;
  float normalised[MAX_HEAD_DIM];
  if (norm.weight) {
    normalise(normalised, head, head_dim, norm);
    head = normalised;
  }
  for (int64_t i = op->rotated; i < head_dim; i++) out[i] = head[i];
  for (int64_t i = 0; i < half; i++) out[i] = head[i] * angles[i] - head[half + i] * angles[half + i];
  for (int64_t i = 0; i < half; i++) out[half + i] = head[half + i] * angles[i] + head[i] * angles[half + i];
}

static void store_head(const Cache *cache, char *pool, int64_t at, const float *head) {
  if (cache->value_bytes == 1)
    for (int64_t i = 0; i < cache->head_dim; i++) ((uint8_t *)pool)[at + i] = to_e4m3(head[i]);
  else if (cache->value_bytes == sizeof(bf16))
    for (int64_t i = 0; i < cache->head_dim; i++) ((bf16 *)pool)[at + i] = to_bf16(head[i]);
  else
    memcpy((float *)pool + at, head, cache->head_dim * sizeof(float));
}

static void rope_and_cache_task(const void *job, int64_t row, int thread) {
  const RopeAndCache *op = job;
  const Cache *cache = &op->cache;
  const int64_t head_dim = cache->head_dim;
  const float *angles = op->rotary.data + op->positions[row] * op->rotary.stride;
  const float *queries = op->qkv.data + row * op->qkv.stride;
  const float *keys = queries + op->heads * head_dim, *values = keys + cache->kv_heads * head_dim;

  for (int64_t i = 0; i < op->heads * head_dim; i += head_dim)
    rotate_head(op->out.data + row * op->out.stride + i, queries + i, angles, op, op->query_norm);

  int64_t location = op->cache_locations ? op->cache_locations[row] : row;
  int64_t page = location / cache->page_tokens, offset = location % cache->page_tokens;
  for (int64_t head = 0; head < cache->kv_heads; head++) {
    int64_t at = page * cache->page_stride + (head * cache->page_tokens + offset) * head_dim;
    float key[MAX_HEAD_DIM];
    rotate_head(key, keys + head * head_dim, angles, op, op->key_norm);
    store_head(cache, cache->keys, at, key);
    float normalised[MAX_HEAD_DIM];
    const float *value = values + head * head_dim;
    if (op->value_norm.weight) normalise(normalised, value, head_dim, op->value_norm);
    store_head(cache, cache->values, at, op->value_norm.weight ? normalised : value);
  }
}

static Status rope_and_cache(Pool *pool, const RopeAndCache *op) {
  if (!all_below(op->positions, op->rows, op->max_positions)) return BAD_INDEX;
  const int64_t locations = op->cache.pages * op->cache.page_tokens;
  if (op->cache_locations && !all_below(op->cache_locations, op->rows, locations)) return BAD_INDEX;
  int64_t width = (op->heads + 2 * op->cache.kv_heads) * op->cache.head_dim;
  pool_run(pool, rope_and_cache_task, op, op->rows, op->rows * width * ROWWISE_COST);
  return OK;
}
