// linear, gated_linear and logits: cuts the product into tasks and tiles, and finishes each tile.
#pragma once
#include "linear_int8.h"
#include "linear_tile.h"

// One function for each shape, since the compiler allocates registers best in a small one.
#define EACH_SHAPE(DO) DO(1, 1) DO(2, 1) DO(3, 1) DO(4, 1) DO(5, 1) DO(6, 1) DO(1, 2) DO(2, 2) DO(3, 2)
#define DEFINE(R, P)                                                                                      \
  static void tile_float32_##R##x##P(Sums sums, const Tile *tile) { multiply(sums, *tile, R, P, false); } \
  static void tile_bf16_##R##x##P(Sums sums, const Tile *tile) { multiply(sums, *tile, R, P, true); }     \
  static void tile_int8_##R##x##P(Sums sums, const Tile *tile) { multiply_int8(sums, *tile, R, P); }
#define LIST(R, P) [R][P] = {tile_float32_##R##x##P, tile_bf16_##R##x##P, tile_int8_##R##x##P},

EACH_SHAPE(DEFINE)

// By rows, panels and WeightFormat.
static void (*const MULTIPLY_TILE[TILE_ROWS + 1][3][3])(Sums, const Tile *) = {EACH_SHAPE(LIST)};

enum {
  BLOCK_BYTES = 256 << 10,  // of the rows that stay in L2 while the weights stream past them
  READ_AHEAD_BYTES = 4096,  // of a lone tile, with one stream of weights
};

typedef struct {
  const Linear *op;
  Rows x;  // op->x, or a copy in the form that the tiles need
  int64_t panels, steps, step_bytes;  // a panel is so many steps of the inner loop
  int64_t panels_per_task, tasks_per_block, block_rows;
} LinearJob;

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
  const int64_t panel_bytes = job->steps * job->step_bytes;
  const char *weights = (const char *)op->weight.data + panel * panel_bytes;

  // The tiles share out the prefetch of the next task's weights, so that memory is busy during all.
  int tiles = divide_up(end - row, TILE_ROWS), streams = WEIGHT_STREAMS(end - row);
  Tile tile = {.x = job->x, .weights = weights, .panel_bytes = panel_bytes};
  tile.prefetch = weights + (streams == 1 && tiles == 1 ? READ_AHEAD_BYTES : panels * panel_bytes);
  tile.prefetch_step = divide_up(panels * job->step_bytes / streams, tiles);
  for (; tiles; tiles--) {
    int rows = divide_up(end - row, tiles);
    Sums sums;
    tile.x.data = job->x.data + row * job->x.stride;
    MULTIPLY_TILE[rows][panels][op->weight.format](sums, &tile);
    tile.prefetch += tile.prefetch_step * job->steps;
    for (int i = 0; i < rows; i++, row++)
      for (int p = 0; p < panels; p++) store_panel(op, &sums[i][p * PANEL_VECTORS], row, panel + p);
  }
}

// Makes a row whole pairs, as bfloat16 weights are, and rounds it if the CPU multiplies those.
static void pair_row_task(const void *argument, int64_t row, int thread) {
  const LinearJob *job = argument;
  const float *x = job->op->x.data + row * job->op->x.stride;
  const int64_t inputs = job->op->weight.inputs;
#if HAS_BF16_DOT
  bf16 *paired = (bf16 *)(job->x.data + row * job->x.stride);
  for (int64_t i = 0; i < inputs; i++) paired[i] = to_bf16(x[i]);
#else
  float *paired = memcpy(job->x.data + row * job->x.stride, x, inputs * sizeof(float));
#endif
  if (inputs % 2) paired[inputs] = 0;
}

static void group_row_task(const void *argument, int64_t row, int thread) {
  const LinearJob *job = argument;
  const float *x = job->op->x.data + row * job->op->x.stride;
  RowGroup *groups = (RowGroup *)(job->x.data + row * job->x.stride);
  for (int64_t i = 0; i < job->steps; i++)
    round_group(&groups[i], x + i * GROUP_INPUTS, job->op->weight.inputs - i * GROUP_INPUTS);
}

static Status linear(Pool *pool, const Linear *op) {
  if (!op->rows) return OK;
  const Matrix *weight = &op->weight;
  const bool is_bf16 = weight->format == WEIGHTS_BF16, is_int8 = weight->format == WEIGHTS_INT8;
  const int64_t steps = divide_up(weight->inputs, is_int8 ? GROUP_INPUTS : is_bf16 ? 2 : 1);
  LinearJob job = {
      .op = op,
      .x = op->x,
      .panels = divide_up(weight->outputs, op->is_gated ? PANEL_WIDTH / 2 : PANEL_WIDTH),
      .steps = steps,
      .step_bytes = is_int8 ? sizeof(WeightGroup) : STEP_BYTES,
      // Two narrow panels give a few rows enough sums to hide an FMA's latency.
      .panels_per_task = PANEL_VECTORS < 4 && op->rows <= TILE_ROWS / 2 ? 2 : 1,
  };
  if (is_int8 || (is_bf16 && (HAS_BF16_DOT || weight->inputs % 2))) {
    int64_t floats_per_step = is_int8 ? sizeof(RowGroup) / sizeof(float) : HAS_BF16_DOT ? 1 : 2;
    job.x.stride = round_up(steps * floats_per_step, LANES);
    job.x.data = pool_scratch(pool, op->rows * job.x.stride * sizeof(float));
    if (!job.x.data) return NO_MEMORY;
    pool_run(pool, is_int8 ? group_row_task : pair_row_task, &job, op->rows, op->rows * weight->inputs * 4);
  }
  int64_t most_rows = max(8 * TILE_ROWS, BLOCK_BYTES / (weight->inputs * sizeof(float)));
  job.block_rows = round_up(divide_up(op->rows, divide_up(op->rows, most_rows)), TILE_ROWS);
  job.tasks_per_block = divide_up(job.panels, job.panels_per_task);
  int64_t tasks = divide_up(op->rows, job.block_rows) * job.tasks_per_block;
  // Reading a weight costs about as much as TILE_ROWS uses of it.
  pool_run(pool, linear_task, &job, tasks, max(op->rows, TILE_ROWS) * weight->inputs * weight->outputs);
  return OK;
}
