// The inner loop of a linear layer: a few rows against one or two panels.
//
// Each output is one lane, summed over the inputs in ascending order. So its bits cannot depend on
// the shape of the tile, the other rows or the thread.
#pragma once

// A step covers two inputs in bfloat16, or one in float32.
enum { STEP_BYTES = PANEL_WIDTH * 4 };

typedef struct {
  Rows x;  // float32, or bfloat16 pairs with HAS_BF16_DOT and bfloat16 weights, or RowGroups with int8 ones
  const char *weights;
  int64_t panel_bytes;
  const char *prefetch;   // weights to request from memory meanwhile
  int64_t prefetch_step;  // in bytes
} Tile;

typedef vec Sums[TILE_ROWS][2 * PANEL_VECTORS];

typedef enum { FLOAT32, FIRST_OF_PAIR, SECOND_OF_PAIR, WHOLE_PAIR } Operand;

INLINE void accumulate(Sums sums, int rows, int panels, const float *const x[TILE_ROWS], int64_t input,
                       const char *weights, int64_t panel_bytes, Operand operand) {
  unrolled_for (int panel = 0; panel < panels; panel++) {
    vec w[PANEL_VECTORS];
    unrolled_for (int v = 0; v < PANEL_VECTORS; v++) {
      w[v] = vec_load(weights + panel * panel_bytes + v * sizeof(vec));
      if (operand == FIRST_OF_PAIR || operand == SECOND_OF_PAIR)
        w[v] = vec_from_pairs(w[v], operand == SECOND_OF_PAIR);
    }
    unrolled_for (int row = 0; row < rows; row++) {
      vec *row_sums = &sums[row][panel * PANEL_VECTORS];
#if HAS_BF16_DOT
      if (operand == WHOLE_PAIR) {
        uint32_t pair;
        memcpy(&pair, x[row] + input, sizeof pair);
        unrolled_for (int v = 0; v < PANEL_VECTORS; v++)
          row_sums[v] = vec_dot_pairs((vec)(pair + (uvec){0}), w[v], row_sums[v]);
        continue;
      }
#endif
      unrolled_for (int v = 0; v < PANEL_VECTORS; v += 2) vec_fma_twice(row_sums + v, x[row] + input, w + v);
    }
  }
}

INLINE void multiply(Sums result, Tile tile, int rows, int panels, bool is_bf16) {
  const int streams = WEIGHT_STREAMS(rows);
  const int64_t stream_bytes = panels * tile.panel_bytes / streams;
  const Operand operand = !is_bf16 ? FLOAT32 : HAS_BF16_DOT ? WHOLE_PAIR : FIRST_OF_PAIR;
  Sums sums = {0};
  const float *x[TILE_ROWS];
  unrolled_for (int row = 0; row < rows; row++) {
    x[row] = tile.x.data + row * tile.x.stride;
    FORGET(x[row]);
  }
  int64_t input = 0;
  const char *weights = tile.weights, *end = weights + tile.panel_bytes;
  do {
    unrolled_for (int stream = 0; stream < streams; stream++)
      unrolled_for (int line = 0; line < panels * STEP_BYTES / streams; line += CACHE_LINE)
        PREFETCH_WEIGHTS(tile.prefetch + stream * stream_bytes + line);
    tile.prefetch += tile.prefetch_step;
    accumulate(sums, rows, panels, x, input++, weights, tile.panel_bytes, operand);
    FORGET(input);
    FORGET(weights);
    if (operand == FIRST_OF_PAIR)
      accumulate(sums, rows, panels, x, input++, weights, tile.panel_bytes, SECOND_OF_PAIR);
  } while ((weights += STEP_BYTES) < end);
  unrolled_for (int row = 0; row < rows; row++)
    unrolled_for (int v = 0; v < panels * PANEL_VECTORS; v++) result[row][v] = sums[row][v];
}
