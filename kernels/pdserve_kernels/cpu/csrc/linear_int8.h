// The inner loop of a linear layer with int8 weights, and the rounding of its rows to 16 bits.
//
// A group's products are summed exactly, in integers, and the groups' sums are scaled and added in
// ascending order. So here too an output's bits depend on its own row alone.
#pragma once
#include "linear_tile.h"

typedef struct {
  int16_t values[GROUP_INPUTS];
  float scale;
} RowGroup;

typedef struct {
  uint16_t scales[PANEL_WIDTH];
  int8_t values[GROUP_INPUTS / 2][PANEL_WIDTH][2];
} WeightGroup;

// Past `count` inputs the group is zero. A NaN or an infinity among them makes its scale NaN.
static void round_group(RowGroup *group, const float *x, int64_t count) {
  vec values[GROUP_INPUTS / LANES], peaks = vec_splat(1e-30f), zeros = {0};
  unrolled_for (int v = 0; v < GROUP_INPUTS / LANES; v++) {
    values[v] = vec_load_some(x + v * LANES, count - v * LANES, 0);
    peaks = vec_max((vec)((uvec)values[v] & 0x7FFFFFFF), peaks);
    zeros += values[v] * 0.0f;
  }
  const float peak = vec_largest(peaks), inverse = INT16_MAX / peak;
  group->scale = peak / INT16_MAX + vec_sum(zeros);
  unrolled_for (int v = 0; v < GROUP_INPUTS / LANES; v++) {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    typedef uint16_t narrow __attribute__((vector_size(2 * LANES)));
    narrow rounded = __builtin_convertvector((uvec)(values[v] * inverse + 0x1.8p23f), narrow);
    memcpy(group->values + v * LANES, &rounded, sizeof rounded);
  }
}

INLINE void multiply_int8(Sums result, Tile tile, int rows, int panels) {
  const int streams = WEIGHT_STREAMS(rows);
  const int64_t stream_bytes = panels * tile.panel_bytes / streams;
  const RowGroup *x[TILE_ROWS];
  unrolled_for (int row = 0; row < rows; row++) {
    x[row] = (const RowGroup *)(tile.x.data + row * tile.x.stride);
    unrolled_for (int v = 0; v < panels * PANEL_VECTORS; v++) result[row][v] = (vec){0};
  }
  for (int64_t at = 0; at < tile.panel_bytes; at += sizeof(WeightGroup)) {
    const WeightGroup *groups[2];
    unrolled_for (int panel = 0; panel < panels; panel++)
      groups[panel] = (const WeightGroup *)(tile.weights + panel * tile.panel_bytes + at);
    unrolled_for (int stream = 0; stream < streams; stream++)
      for (int line = 0; line < tile.prefetch_step; line += CACHE_LINE)
        PREFETCH_WEIGHTS(tile.prefetch + stream * stream_bytes + line);
    tile.prefetch += tile.prefetch_step;

    ivec sums[TILE_ROWS][2 * PANEL_VECTORS] = {0};
    _Pragma("GCC unroll 2") for (int64_t pair = 0; pair < GROUP_INPUTS / 2; pair++)
      unrolled_for (int panel = 0; panel < panels; panel++) {
        ivec w[PANEL_VECTORS];
        unrolled_for (int v = 0; v < PANEL_VECTORS; v++)
          w[v] = vec_load_int8(groups[panel]->values[pair][v * LANES]);
        unrolled_for (int row = 0; row < rows; row++)
          unrolled_for (int v = 0; v < PANEL_VECTORS; v += 2)
            vec_dot_twice(&sums[row][panel * PANEL_VECTORS + v], x[row]->values + 2 * pair, w + v);
      }

    unrolled_for (int v = 0; v < panels * PANEL_VECTORS; v++) {
      vec scales = vec_load_half(groups[v / PANEL_VECTORS]->scales + v % PANEL_VECTORS * LANES);
      unrolled_for (int row = 0; row < rows; row++)
        result[row][v] =
            vec_fma(__builtin_convertvector(sums[row][v], vec), scales * x[row]->scale, result[row][v]);
    }
    __asm__ volatile("" ::: "memory");  // the totals stay in memory: the sums need every register
    unrolled_for (int row = 0; row < rows; row++) x[row]++;
  }
}
