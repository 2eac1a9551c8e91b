// Primitives for any number of lanes. ZIP_LOW and ZIP_HIGH interleave the halves of two vectors.
#pragma once

INLINE void vec_fma_twice(vec sums[2], const float *x, const vec w[2]) {
  unrolled_for (int i = 0; i < 2; i++) sums[i] = vec_fma(vec_splat(*x), w[i], sums[i]);
}

INLINE vec vec_load_bf16(const bf16 *from) {
  bf16 __attribute__((vector_size(2 * LANES))) narrow;
  memcpy(&narrow, from, sizeof narrow);
  return (vec)(__builtin_convertvector(narrow, uvec) << 16);
}

// log2(LANES) perfect shuffles make a transpose.
INLINE void vec_load_columns(vec columns[LANES], const char *const rows[LANES], int64_t offset) {
  unrolled_for (int i = 0; i < LANES; i++) columns[i] = vec_load(rows[i] + offset);
  unrolled_for (int round = 0; round < __builtin_ctz(LANES); round++) {
    vec zipped[LANES];
    unrolled_for (int i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = ZIP_LOW(columns[i], columns[i + LANES / 2]);
      zipped[2 * i + 1] = ZIP_HIGH(columns[i], columns[i + LANES / 2]);
    }
    unrolled_for (int i = 0; i < LANES; i++) columns[i] = zipped[i];
  }
}
