// Decodes quantised weights, a chunk of inputs at a time, into a float32 panel that stays in the cache.
#pragma once
#include "linear_tile.h"

enum { CHUNK_INPUTS = 128, CODES_AHEAD_BYTES = 2048 };  // every group's size divides a chunk's

INLINE bool is_integer(int64_t format) { return format == CODES_INT4 || format == CODES_INT8; }
INLINE int code_bits(int64_t format) { return format == CODES_INT4 || format == CODES_E2M1 ? 4 : 8; }

// Those of one panel.
static int64_t group_bytes(const Matrix *weight) {
  return (1 + is_integer(weight->format) + weight->group * code_bits(weight->format) / 32) * STEP_BYTES;
}

INLINE void decode_groups(float *out, const char *from, int64_t groups, int64_t group, int format) {
  const int bits = code_bits(format);
  for (; groups; groups--) {
    const char *scales = from;
    from += (1 + is_integer(format)) * STEP_BYTES;
    for (int64_t i = 0; i < group; i += 32 / bits, from += STEP_BYTES, out += 32 / bits * PANEL_WIDTH) {
      unrolled_for (int line = 0; line < STEP_BYTES; line += CACHE_LINE)
        PREFETCH_WEIGHTS(from + CODES_AHEAD_BYTES + line);
      for (int v = 0; v < PANEL_VECTORS; v++) {
        const uvec word = (uvec)vec_load(from + v * sizeof(vec));
        const vec scale = vec_load(scales + v * sizeof(vec));
        const vec offset = is_integer(format) ? vec_load(scales + STEP_BYTES + v * sizeof(vec)) : (vec){0};
        unrolled_for (int k = 0; k < 32 / bits; k++) {
          const uvec codes = word >> k * bits;
          const vec integers = __builtin_convertvector((ivec)(codes & ((1 << bits) - 1)), vec);
          vec_store(out + k * PANEL_WIDTH + v * LANES,
                    is_integer(format) ? vec_fma(integers, scale, offset)
                                       : scale * (bits == 4 ? vec_from_e2m1(codes) : vec_from_e4m3(codes)));
        }
      }
    }
  }
}

// Fills `out` with `count` inputs of a panel, and with the rest of their last group.
static void decode_chunk(float *out, const Matrix *weight, int64_t panel, int64_t first, int64_t count) {
  const int64_t group = weight->group, groups = divide_up(count, group);
  const int64_t place = panel * divide_up(weight->inputs, group) + first / group;
  const char *from = (const char *)weight->data + place * group_bytes(weight);
  switch (weight->format) {
    case CODES_INT4: decode_groups(out, from, groups, group, CODES_INT4); break;
    case CODES_INT8: decode_groups(out, from, groups, group, CODES_INT8); break;
    case CODES_E2M1: decode_groups(out, from, groups, group, CODES_E2M1); break;
    default: decode_groups(out, from, groups, group, CODES_E4M3);
  }
}
