// AVX-512 with VNNI: 32 registers of 16 lanes. The including file defines FEATURES and HAS_BF16_DOT.
#pragma once

// The tests define EMULATED_AVX512 and their own intrinsics, to run this file on any x86-64 CPU.
#if !defined(EMULATED_AVX512)
#include <immintrin.h>

static bool is_supported(void) {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni") &&
         (!HAS_BF16_DOT || __builtin_cpu_supports("avx512bf16"));
}

#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#else
#define TARGET(features) PRAGMA(GCC target(features))
#endif
TARGET(FEATURES)
#endif

#define LANES 16
#define PANEL_VECTORS 4
#include "vector_types.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE float vec_largest(vec v) { return _mm512_reduce_max_ps(v); }
INLINE bool vec_any(ivec mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
INLINE ivec vec_dot_words(ivec a, ivec b, ivec c) {
  return (ivec)_mm512_dpwssd_epi32((__m512i)c, (__m512i)a, (__m512i)b);
}
#if HAS_BF16_DOT
INLINE vec vec_dot_pairs(vec a, vec b, vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#endif

#define ZIP_LOW(a, b) SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)
#define ZIP_HIGH(a, b) SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
#include "vector_generic.h"

#include "all_kernels.h"

#if defined(__clang__) && !defined(EMULATED_AVX512)
#pragma clang attribute pop
#endif
