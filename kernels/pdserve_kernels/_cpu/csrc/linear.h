// linear, gated_linear and logits: cuts the product into tasks and tiles, and finishes each tile.
#pragma once
#include "linear_tile.h"

enum {
  BLOCK_BYTES = 256 << 10,  // of the rows that stay in L2 while the weights stream past them
  PREFETCH_BYTES = 2048,    // covers the latency of memory
};

INLINE vec vec_silu(vec x) {
  x = vec_max(vec_splat(-88), x);
  return x / (1.0f + vec_exp(-x));
}

INLINE void store_panel(const Linear *op, const vec *sums, int64_t row, int64_t panel) {
  float *out = op->out.data + row * op->out.stride;
  const int64_t outputs = op->weight.outputs;
  if (op->is_gated) {
    for (int v = 0; v < PANEL_VECTORS / 2; v++) {
      int64_t at = panel * PANEL_WIDTH / 2 + v * LANES;
      vec_store_some(out + at, vec_silu(sums[v]) * sums[v + PANEL_VECTORS / 2], outputs - at);
    }
    return;
  }
  for (int v = 0; v < PANEL_VECTORS; v++) {
    int64_t at = panel * PANEL_WIDTH + v * LANES;
    vec sum = sums[v];
    if (op->bias) sum += vec_load_some(op->bias + at, outputs - at, 0);
    if (op->residual.data)
      sum += vec_load_some(op->residual.data + row * op->residual.stride + at, outputs - at, 0);
    vec_store_some(out + at, sum, outputs - at);
  }
}

static void linear_task(const void *argument, int64_t index, int thread) {
  const LinearJob *job = argument;
  const Linear *op = job->op;
  int64_t row = index / job->tasks_per_block * job->block_rows, end = min(row + job->block_rows, op->rows);
  int64_t panel = index % job->tasks_per_block * job->panels_per_task;
  int panels = min(job->panels_per_task, job->panels - panel);
  const char *weights = (const char *)op->weight.data + panel * job->panel_bytes;

  // A lone tile prefetches just ahead of itself. Several share out the next task's panel, so that
  // memory is busy during all of them.
  int tiles = divide_up(end - row, TILE_ROWS);
  Prefetch ahead = {weights + (tiles > 1 ? job->panel_bytes : PREFETCH_BYTES), divide_up(STEP_BYTES, tiles)};
  if (panels > 1) ahead.next = weights + 2 * job->panel_bytes;
  for (; tiles; tiles--) {
    int rows = divide_up(end - row, tiles);
    Sums sums;
    multiply_any_tile(sums, rows, panels, job, job->x.data + row * job->x.stride, weights, ahead);
    ahead.next += ahead.bytes_per_step * (job->panel_bytes / STEP_BYTES);
    for (int i = 0; i < rows; i++, row++)
      for (int p = 0; p < panels; p++) store_panel(op, &sums[i][p * PANEL_VECTORS], row, panel + p);
  }
}

#if defined(HAS_BF16_DOT)
static void round_row_task(const void *argument, int64_t row, int thread) {
  const LinearJob *job = argument;
  const float *x = job->op->x.data + row * job->op->x.stride;
  bf16 *rounded = (bf16 *)(job->x.data + row * job->x.stride);
  int64_t inputs = job->op->weight.inputs;
  for (int64_t i = 0; i < inputs; i++) rounded[i] = to_bf16(x[i]);
  if (inputs % 2) rounded[inputs] = 0;
}
#endif

static Status linear(Pool *pool, const Linear *op) {
  if (!op->rows) return OK;
  const Matrix *weight = &op->weight;
  int64_t steps = weight->is_bf16 ? divide_up(weight->inputs, 2) : weight->inputs;
  LinearJob job = {
      .op = op,
      .x = op->x,
      .panels = divide_up(weight->outputs, op->is_gated ? PANEL_WIDTH / 2 : PANEL_WIDTH),
      .panel_bytes = steps * STEP_BYTES,
      .panels_per_task = op->rows <= TILE_ROWS / 2 ? 2 : 1,  // enough sums to hide an FMA's latency
  };
#if defined(HAS_BF16_DOT)
  if (weight->is_bf16) {
    job.x.stride = round_up(steps, LANES);
    job.x.data = pool_scratch(pool, op->rows * job.x.stride * sizeof(float));
    if (!job.x.data) return NO_MEMORY;
    pool_run(pool, round_row_task, &job, op->rows, op->rows * weight->inputs * 4);
  }
#endif
  int64_t most_rows = max(8 * TILE_ROWS, BLOCK_BYTES / (weight->inputs * sizeof(float)));
  job.block_rows = round_up(divide_up(op->rows, divide_up(op->rows, most_rows)), TILE_ROWS);
  job.tasks_per_block = divide_up(job.panels, job.panels_per_task);
  int64_t tasks = divide_up(op->rows, job.block_rows) * job.tasks_per_block;
  // Reading a weight costs about as much as TILE_ROWS uses of it.
  pool_run(pool, linear_task, &job, tasks, max(op->rows, TILE_ROWS) * weight->inputs * weight->outputs);
  return OK;
}
