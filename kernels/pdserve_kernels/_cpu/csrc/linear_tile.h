// The inner loop of a linear layer: a few rows against one or two panels.
//
// Each output is one lane, summed over the inputs in ascending order. So its bits cannot depend on
// the shape of the tile, the other rows or the thread.
#pragma once

// A step covers two inputs in bfloat16, or one in float32.
enum { STEP_BYTES = PANEL_WIDTH * 4 };

typedef struct {
  const Linear *op;
  Rows x;  // op->x, or its bfloat16 pairs where the CPU multiplies those
  int64_t panels, panel_bytes;
  int64_t panels_per_task, tasks_per_block, block_rows;
} LinearJob;

// Weights to request from memory while a tile computes, and how far to move on with each step.
typedef struct {
  const char *next;
  int64_t bytes_per_step;
} Prefetch;

typedef vec Sums[TILE_ROWS][2 * PANEL_VECTORS];

typedef enum { FLOAT32, FIRST_OF_PAIR, SECOND_OF_PAIR, WHOLE_PAIR } Operand;

INLINE void accumulate(Sums sums, int rows, int panels, const float *x, int64_t x_stride,
                       const char *weights, int64_t panel_bytes, Operand operand) {
  UNROLLED for (int panel = 0; panel < panels; panel++) {
    vec w[PANEL_VECTORS];
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
      w[v] = vec_load(weights + panel * panel_bytes + v * sizeof(vec));
      if (operand == FIRST_OF_PAIR || operand == SECOND_OF_PAIR)
        w[v] = vec_from_pairs(w[v], operand == SECOND_OF_PAIR);
    }
    UNROLLED for (int row = 0; row < rows; row++) {
      UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        vec *sum = &sums[row][panel * PANEL_VECTORS + v];
#if defined(HAS_BF16_DOT)
        if (operand == WHOLE_PAIR) {
          uint32_t pair;
          memcpy(&pair, &x[row * x_stride], sizeof pair);
          *sum = vec_dot_pairs((vec)(pair + (uvec){0}), w[v], *sum);
          continue;
        }
#endif
        *sum = vec_fma(vec_splat(x[row * x_stride]), w[v], *sum);
      }
    }
  }
}

INLINE void prefetch_step(Prefetch *ahead, int panels, int64_t panel_bytes) {
  UNROLLED for (int panel = 0; panel < panels; panel++)
    UNROLLED for (int line = 0; line < STEP_BYTES; line += CACHE_LINE)
      __builtin_prefetch(ahead->next + panel * panel_bytes + line);
  ahead->next += ahead->bytes_per_step;
}

INLINE void multiply_tile(Sums result, int rows, int panels, const LinearJob *job, const float *x,
                          const char *weights, Prefetch ahead) {
  const int64_t stride = job->x.stride, panel_bytes = job->panel_bytes, inputs = job->op->weight.inputs;
  Sums sums = {0};
  if (!job->op->weight.is_bf16) {
    for (const float *end = x + inputs; x < end; x++, weights += STEP_BYTES) {
      prefetch_step(&ahead, panels, panel_bytes);
      accumulate(sums, rows, panels, x, stride, weights, panel_bytes, FLOAT32);
    }
  } else {
#if defined(HAS_BF16_DOT)
    for (const float *end = x + divide_up(inputs, 2); x < end; x++, weights += STEP_BYTES) {
      prefetch_step(&ahead, panels, panel_bytes);
      accumulate(sums, rows, panels, x, stride, weights, panel_bytes, WHOLE_PAIR);
    }
#else
    for (const float *end = x + inputs - 1; x < end; x += 2, weights += STEP_BYTES) {
      prefetch_step(&ahead, panels, panel_bytes);
      accumulate(sums, rows, panels, x, stride, weights, panel_bytes, FIRST_OF_PAIR);
      __asm__("" : "+r"(weights));  // makes the compiler load again, where it would spill a sum
      accumulate(sums, rows, panels, x + 1, stride, weights, panel_bytes, SECOND_OF_PAIR);
    }
    if (inputs % 2) accumulate(sums, rows, panels, x, stride, weights, panel_bytes, FIRST_OF_PAIR);
#endif
  }
  UNROLLED for (int row = 0; row < rows; row++)
    UNROLLED for (int v = 0; v < panels * PANEL_VECTORS; v++) result[row][v] = sums[row][v];
}

// Two panels fit only with half the rows.
static __attribute__((noinline)) void multiply_any_tile(Sums sums, int rows, int panels, const LinearJob *job,
                                                        const float *x, const char *weights, Prefetch ahead) {
#define SHAPE(ROWS, PANELS) \
  if (rows == ROWS && panels == PANELS) multiply_tile(sums, ROWS, PANELS, job, x, weights, ahead);
  SHAPE(6, 1) SHAPE(5, 1) SHAPE(4, 1) SHAPE(3, 1) SHAPE(2, 1) SHAPE(1, 1)
  SHAPE(3, 2) SHAPE(2, 2) SHAPE(1, 2)
#undef SHAPE
}
