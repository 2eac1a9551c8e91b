// linear, gated_linear and logits: cuts the product into tasks and tiles, and finishes each tile.
#pragma once
#include <math.h>

#include "linear_codes.h"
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
  DECODED_ROWS = 8 * TILE_ROWS,  // that share one decoding of quantised weights
  READ_AHEAD_BYTES = 4096,  // of a lone tile, with one stream of weights
};

typedef struct {
  const Linear *op;
  Rows x;  // op->x, or a copy in the form that the tiles need
  int64_t panels, steps, step_bytes;  // a panel is so many steps of the inner loop
  int64_t panels_per_task, tasks_per_block, block_rows;
} LinearJob;

INLINE vec activate(vec gate, vec up, Activation activation) {
  gate = vec_max(vec_splat(-88), gate);
  vec opening = gate;
  if (activation == GELU) opening *= 1.5957691216f + 0.0713548163f * gate * gate;
  if (activation == SWIGLU_OAI) opening *= 1.702f, up += 1.0f;
  return gate / (1.0f + vec_exp(-vec_max(vec_splat(-88), opening))) * up;
}

static vec softly_capped(vec x, float cap) {
  for (int i = 0; i < LANES; i++) x[i] = cap * tanhf(x[i] / cap);
  return x;
}

INLINE void store_panel(const Linear *op, const vec *sums, int64_t row, int64_t panel) {
  float *out = op->out.data + row * op->out.stride;
  const int64_t outputs = op->weight.outputs;
  if (op->activation) {
    for (int v = 0; v < PANEL_VECTORS / 2; v++) {
      int64_t at = panel * PANEL_WIDTH / 2 + v * LANES;
      vec gate = sums[v], up = sums[v + PANEL_VECTORS / 2];
      if (op->residual.data) {
        const float *addend = op->residual.data + row * op->residual.stride + at;
        gate += vec_load_some(addend, outputs - at, 0);
        up += vec_load_some(addend + outputs, outputs - at, 0);
      }
      vec_store_some(out + at, activate(gate, up, op->activation), outputs - at);
    }
    return;
  }
  for (int v = 0; v < PANEL_VECTORS; v++) {
    int64_t at = panel * PANEL_WIDTH + v * LANES;
    vec sum = sums[v];
    if (op->bias) sum += vec_load_some(op->bias + at, outputs - at, 0);
    if (op->residual.data)
      sum += vec_load_some(op->residual.data + row * op->residual.stride + at, outputs - at, 0);
    if (op->soft_cap) sum = softly_capped(sum, op->soft_cap);
    vec_store_some(out + at, sum, outputs - at);
  }
}

// Each chunk is summed on its own, and the chunks are added in ascending order, whatever the rows.
static void multiply_codes(const LinearJob *job, int64_t first_row, int64_t rows, int64_t panel, int panels) {
  const Matrix *weight = &job->op->weight;
  vec decoded[2 * CHUNK_INPUTS][PANEL_VECTORS], totals[DECODED_ROWS][2 * PANEL_VECTORS];
  memset(totals, 0, rows * sizeof *totals);
  for (int64_t first = 0; first < weight->inputs; first += CHUNK_INPUTS) {
    const int64_t count = min(CHUNK_INPUTS, weight->inputs - first);
    for (int p = 0; p < panels; p++) decode_chunk((float *)decoded[p * count], weight, panel + p, first, count);
    Tile tile = {.x = job->x, .weights = (char *)decoded, .panel_bytes = count * STEP_BYTES};
    tile.prefetch = tile.weights;
    for (int64_t row = 0; row < rows; row += TILE_ROWS) {
      const int height = min(TILE_ROWS, rows - row);
      Sums sums;
      tile.x.data = job->x.data + (first_row + row) * job->x.stride + first;
      MULTIPLY_TILE[height][panels][WEIGHTS_FLOAT32](sums, &tile);
      for (int i = 0; i < height; i++)
        for (int v = 0; v < panels * PANEL_VECTORS; v++) totals[row + i][v] += sums[i][v];
    }
  }
  for (int64_t row = 0; row < rows; row++)
    for (int p = 0; p < panels; p++)
      store_panel(job->op, &totals[row][p * PANEL_VECTORS], first_row + row, panel + p);
}

static void linear_task(const void *argument, int64_t index, int thread) {
  const LinearJob *job = argument;
  const Linear *op = job->op;
  int64_t row = index / job->tasks_per_block * job->block_rows, end = min(row + job->block_rows, op->rows);
  int64_t panel = index % job->tasks_per_block * job->panels_per_task;
  int panels = min(job->panels_per_task, job->panels - panel);
  if (op->weight.format >= CODES_INT4) {
    for (; row < end; row += DECODED_ROWS) multiply_codes(job, row, min(DECODED_ROWS, end - row), panel, panels);
    return;
  }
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

static int64_t steps_of(const Matrix *weight) {
  const int64_t format = weight->format;
  return divide_up(weight->inputs, format == WEIGHTS_INT8 ? GROUP_INPUTS : format == WEIGHTS_BF16 ? 2 : 1);
}

// The floats that `prepare_row` fills.
static int64_t prepared_stride(const Matrix *weight) {
  const bool is_int8 = weight->format == WEIGHTS_INT8, is_wide = weight->format == WEIGHTS_BF16 && !HAS_BF16_DOT;
  return round_up(steps_of(weight) * (is_int8 ? sizeof(RowGroup) / sizeof(float) : 1 + is_wide), LANES);
}

// Copies a row in the form that the tiles need: groups for int8 weights, and whole pairs for bfloat16 ones,
// rounded if the CPU multiplies those.
static void prepare_row(float *out, const float *x, const Matrix *weight) {
  const int64_t inputs = weight->inputs;
  if (weight->format == WEIGHTS_INT8) {
    for (int64_t i = 0; i < inputs; i += GROUP_INPUTS)
      round_group((RowGroup *)out + i / GROUP_INPUTS, x + i, inputs - i);
  } else if (weight->format == WEIGHTS_BF16 && HAS_BF16_DOT) {
    for (int64_t i = 0; i < inputs; i++) ((bf16 *)out)[i] = to_bf16(x[i]);
    if (inputs % 2) ((bf16 *)out)[inputs] = 0;
  } else if (weight->order) {
    for (int64_t i = 0; i < inputs; i++) out[i] = x[weight->order[i]];
  } else {
    memcpy(out, x, inputs * sizeof(float));
    if (weight->format == WEIGHTS_BF16 && inputs % 2) out[inputs] = 0;
  }
}

static void prepare_row_task(const void *argument, int64_t row, int thread) {
  const LinearJob *job = argument;
  prepare_row(job->x.data + row * job->x.stride, job->op->x.data + row * job->op->x.stride, &job->op->weight);
}

static LinearJob plan_linear(const Linear *op) {
  const Matrix *weight = &op->weight;
  LinearJob job = {
      .op = op,
      .x = op->x,
      .panels = divide_up(weight->outputs, op->activation ? PANEL_WIDTH / 2 : PANEL_WIDTH),
      .steps = steps_of(weight),
      .step_bytes = weight->format == WEIGHTS_INT8 ? sizeof(WeightGroup) : STEP_BYTES,
      // Two narrow panels give a few rows enough sums to hide an FMA's latency.
      .panels_per_task = PANEL_VECTORS < 4 && op->rows <= TILE_ROWS / 2 ? 2 : 1,
  };
  int64_t most_rows = max(8 * TILE_ROWS, BLOCK_BYTES / (weight->inputs * sizeof(float)));
  job.block_rows = round_up(divide_up(op->rows, divide_up(op->rows, most_rows)), TILE_ROWS);
  job.tasks_per_block = divide_up(job.panels, job.panels_per_task);
  return job;
}

static int64_t tasks_of(const LinearJob *job) {
  return divide_up(job->op->rows, job->block_rows) * job->tasks_per_block;
}

// Reading a weight costs about as much as TILE_ROWS uses of it.
static int64_t cost_of(const Linear *op) {
  return max(op->rows, TILE_ROWS) * op->weight.inputs * op->weight.outputs;
}

static Status linear(Pool *pool, const Linear *op) {
  if (!op->rows) return OK;
  const Matrix *weight = &op->weight;
  LinearJob job = plan_linear(op);
  const bool needs_pairs = weight->format == WEIGHTS_BF16 && (HAS_BF16_DOT || weight->inputs % 2);
  if (weight->format == WEIGHTS_INT8 || needs_pairs || weight->order) {
    job.x.stride = prepared_stride(weight);
    job.x.data = pool_scratch(pool, op->rows * job.x.stride * sizeof(float));
    if (!job.x.data) return NO_MEMORY;
    pool_run(pool, prepare_row_task, &job, op->rows, op->rows * weight->inputs * 4);
  }
  pool_run(pool, linear_task, &job, tasks_of(&job), cost_of(op));
  return OK;
}
