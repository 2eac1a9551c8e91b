// AVX2 with FMA: 16 registers of 8 lanes.
#include <float.h>
#include <math.h>

#include "kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

static bool is_supported(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define LANES 8
#define PANEL_VECTORS 2
#define HAS_BF16_DOT 0
#define WEIGHT_STREAMS(rows) ((rows) == 1 ? 8 : 2)  // tuned on Zen 3: a single row has the time to ask
#define PREFETCH_WEIGHTS __builtin_prefetch
#include "vector_types.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE bool vec_any(ivec mask) { return _mm256_movemask_ps((vec)mask); }

// A full tile needs all 16 registers. Given intrinsics, the compiler loads early and spills sums.
INLINE void vec_fma_twice(vec sums[2], const float *x, const vec w[2]) {
  vec first = sums[0], second = sums[1];
  __asm__ volatile("vbroadcastss %2, %%ymm15; vfmadd231ps %3, %%ymm15, %0; vfmadd231ps %4, %%ymm15, %1"
                   : "+&x"(first), "+&x"(second)
                   : "m"(*x), "x"(w[0]), "x"(w[1])
                   : "xmm15");
  sums[0] = first, sums[1] = second;
}

INLINE void vec_dot_twice(ivec sums[2], const int16_t *x, const ivec w[2]) {
  ivec first = sums[0], second = sums[1];
  __asm__ volatile(
      "vpbroadcastd %2, %%ymm15; vpmaddwd %3, %%ymm15, %%ymm14; vpmaddwd %4, %%ymm15, %%ymm15;"
      "vpaddd %%ymm14, %0, %0; vpaddd %%ymm15, %1, %1"
      : "+x"(first), "+x"(second)
      : "m"(*(const int16_t(*)[2])x), "x"(w[0]), "x"(w[1])
      : "xmm14", "xmm15");
  sums[0] = first, sums[1] = second;
}

INLINE ivec vec_load_int8(const int8_t *from) {
  return (ivec)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
}

INLINE vec vec_load_bf16(const bf16 *from) {
  return (vec)((uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)) << 16);
}

INLINE float vec_largest(vec v) {
  v = vec_max(v, SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3));
  v = vec_max(v, SHUFFLE(v, v, 2, 3, 0, 1, 6, 7, 4, 5));
  return vec_max(v, SHUFFLE(v, v, 1, 0, 3, 2, 5, 4, 7, 6))[0];
}

// Shuffles within 128-bit halves are the cheap ones, so this transposes four 4 x 4 blocks.
INLINE void vec_load_columns(vec columns[LANES], const char *const rows[LANES], int64_t offset) {
  unrolled_for (int half = 0; half < 2; half++, offset += 16, columns += 4) {
    vec v[4];
    unrolled_for (int i = 0; i < 4; i++)
      v[i] = _mm256_loadu2_m128((const float *)(rows[i + 4] + offset), (const float *)(rows[i] + offset));
    vec low[] = {_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpackhi_ps(v[0], v[1])};
    vec high[] = {_mm256_unpacklo_ps(v[2], v[3]), _mm256_unpackhi_ps(v[2], v[3])};
    unrolled_for (int i = 0; i < 2; i++) {
      columns[2 * i] = _mm256_shuffle_ps(low[i], high[i], 0x44);
      columns[2 * i + 1] = _mm256_shuffle_ps(low[i], high[i], 0xEE);
    }
  }
}

#include "all_kernels.h"

const Kernels avx2_kernels = KERNELS("avx2");

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
