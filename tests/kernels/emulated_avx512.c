// The AVX-512 kernels over scalar stand-ins for their intrinsics, after Intel's pseudocode.
#include <math.h>

#include "scalar.h"

#define EMULATED_AVX512
#define STAND_IN static __attribute__((noinline))
#define EACH_LANE for (int i = 0; i < 16; i++)

typedef float __m512 __attribute__((vector_size(64)));
typedef int32_t __m512i __attribute__((vector_size(64)));
typedef bf16 __m512bh __attribute__((vector_size(64)));

static bool is_supported(void) { return true; }

STAND_IN __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  EACH_LANE c[i] = (double)a[i] * b[i] + c[i];
  return c;
}

STAND_IN __m512 _mm512_max_ps(__m512 a, __m512 b) {
  EACH_LANE b[i] = a[i] > b[i] ? a[i] : b[i];
  return b;
}

STAND_IN float _mm512_reduce_max_ps(__m512 a) {
  EACH_LANE a[0] = fmaxf(a[0], a[i]);
  return a[0];
}

STAND_IN uint16_t _mm512_test_epi32_mask(__m512i a, __m512i b) {
  uint16_t mask = 0;
  EACH_LANE mask |= ((a[i] & b[i]) != 0) << i;
  return mask;
}

STAND_IN __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  EACH_LANE {
    sum[i] += from_bf16(a[2 * i + 1]) * from_bf16(b[2 * i + 1]);
    sum[i] += from_bf16(a[2 * i]) * from_bf16(b[2 * i]);
  }
  return sum;
}

STAND_IN __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  EACH_LANE sums[i] += (int16_t)a[i] * (int16_t)b[i] + (int16_t)(a[i] >> 16) * (int16_t)(b[i] >> 16);
  return sums;
}

#include "isa_avx512_bf16.c"
