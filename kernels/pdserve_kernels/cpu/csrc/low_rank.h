// The products of LoRA adapters. A task is one part of one row.
#pragma once

enum { LOW_RANK_COST = 4 };  // of a multiply-add here, in a matmul's
enum { LOW_RANK_VECTORS = 4 };  // independent sums, which hide an FMA's latency

static const LowRankEntry *entry_of(const LowRank *op, int64_t row, int64_t part) {
  const int32_t slot = op->slots[op->request_slots[op->row_sequences[row]] * op->slot_stride];
  return slot < 0 || slot >= ADAPTER_SLOTS ? NULL : &op->index[part * ADAPTER_SLOTS + slot];
}

static float dot_product(const float *x, const float *y, int64_t width) {
  vec sums[LOW_RANK_VECTORS] = {0};
  int64_t at = 0;
  for (; at + LOW_RANK_VECTORS * LANES <= width; at += LOW_RANK_VECTORS * LANES)
    unrolled_for (int v = 0; v < LOW_RANK_VECTORS; v++)
      sums[v] = vec_fma(vec_load(x + at + v * LANES), vec_load(y + at + v * LANES), sums[v]);
  for (; at < width; at += LANES)
    sums[0] = vec_fma(vec_load_some(x + at, width - at, 0), vec_load_some(y + at, width - at, 0), sums[0]);
  return vec_sum(sums[0] + sums[1] + sums[2] + sums[3]);
}

static void low_rank_task(const void *job, int64_t index, int thread) {
  const LowRank *op = job;
  const int64_t row = index % op->rows, part = index / op->rows, width = op->widths[part];
  const LowRankEntry *entry = entry_of(op, row, part);
  int64_t first = 0;
  for (int64_t before = 0; before < part; before++) first += op->widths[before];

  float *out = op->out.data + row * op->out.stride + first;
  if (op->residual.data)
    memcpy(out, op->residual.data + row * op->residual.stride + first, width * sizeof *out);
  else
    memset(out, 0, width * sizeof *out);
  for (int64_t rank = 0; rank < entry->rank; rank++) {
    const float *down = op->values + entry->down + rank * op->inputs, *up = op->values + entry->up + rank * width;
    const vec shrunk = vec_splat(dot_product(op->x.data + row * op->x.stride, down, op->inputs));
    int64_t at = 0;
    for (; at + LANES <= width; at += LANES) vec_store(out + at, vec_fma(shrunk, vec_load(up + at), vec_load(out + at)));
    for (; at < width; at++) out[at] += shrunk[0] * up[at];
  }
}

static Status low_rank(Pool *pool, const LowRank *op) {
  if (!all_below(op->row_sequences, op->rows, op->sequences)) return BAD_INDEX;
  if (!all_below(op->request_slots, op->sequences, op->requests)) return BAD_INDEX;
  int64_t cost = 0;
  for (int64_t part = 0; part < op->parts; part++)
    for (int64_t row = 0; row < op->rows; row++) {
      const LowRankEntry *entry = entry_of(op, row, part);
      if (!entry || min(entry->rank, min(entry->down, entry->up)) < 0) return BAD_INDEX;
      if (max(entry->down + entry->rank * op->inputs, entry->up + entry->rank * op->widths[part]) > op->value_count)
        return BAD_INDEX;
      cost += entry->rank * (op->inputs + op->widths[part]) * LOW_RANK_COST;
    }
  pool_run(pool, low_rank_task, op, op->rows * op->parts, cost);
  return OK;
}
