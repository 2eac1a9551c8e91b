// Primitives for any number of lanes. ZIP_LOW and ZIP_HIGH interleave the halves of two vectors,
// and vec_dot_words adds the dot product of each lane's int16 pairs to its last argument.
#pragma once

INLINE void vec_fma_twice(vec sums[2], const float *x, const vec w[2]) {
  unrolled_for (int i = 0; i < 2; i++) sums[i] = vec_fma(vec_splat(*x), w[i], sums[i]);
}

INLINE vec vec_load_bf16(const bf16 *from) {
  bf16 __attribute__((vector_size(2 * LANES))) narrow;
  memcpy(&narrow, from, sizeof narrow);
  return (vec)(__builtin_convertvector(narrow, uvec) << 16);
}

INLINE ivec vec_load_int8(const int8_t *from) {
  typedef int16_t words __attribute__((vector_size(4 * LANES)));
  int8_t __attribute__((vector_size(2 * LANES))) narrow;
  memcpy(&narrow, from, sizeof narrow);
  return (ivec) __builtin_convertvector(narrow, words);
}

INLINE void vec_dot_twice(ivec sums[2], const int16_t *x, const ivec w[2]) {
  int32_t pair;
  memcpy(&pair, x, sizeof pair);
  unrolled_for (int i = 0; i < 2; i++) sums[i] = vec_dot_words(pair + (ivec){0}, w[i], sums[i]);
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
