// The compiler's generic vectors, of LANES lanes. An isa_*.c file defines over them:
//   vec_fma(a, b, c)        a * b + c
//   vec_fma_twice(s, x, w)  s[0] += *x * w[0] and s[1] += *x * w[1], rounded as by vec_fma
//   vec_max(a, b)           a > b ? a : b, so b if either is NaN
//   vec_largest(v)          the largest lane
//   vec_any(mask)           whether any lane is set
//   vec_load_bf16(p)        LANES bfloat16 values, widened
//   vec_load_int8(p)        2 * LANES int8 values, widened to a pair of int16 in each lane
//   vec_dot_twice(s, x, w)  s[i] += the dot product of the int16 pair at x with each lane of w[i]
//   vec_load_columns(...)   a vector from each of LANES rows, at a byte offset, transposed
//   vec_dot_pairs(a, b, c)  with HAS_BF16_DOT: c plus the dot product of each lane's bfloat16 pairs
// It also says how to read weights, for which the instruction set stands in for the CPU's generation:
//   WEIGHT_STREAMS(rows)    at how many places at once a tile of that many rows requests them from memory
//   PREFETCH_WEIGHTS(p)     one such request
#pragma once

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));  // also what comparisons give
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

INLINE vec vec_load(const void *from) {
  vec value;
  memcpy(&value, from, sizeof value);
  return value;
}

INLINE void prefetch_to_l2(const void *from) { __builtin_prefetch(from, 0, 2); }

INLINE void vec_store(float *to, vec value) { memcpy(to, &value, sizeof value); }

INLINE vec vec_splat(float value) { return value - (vec){0}; }

INLINE vec vec_select(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
