// Any 64-bit little-endian CPU. The compiler maps 4 lanes onto SSE2 or NEON.
#include <float.h>
#include <math.h>

#include "kernels.h"

static bool is_supported(void) { return true; }

#define LANES 4
#define PANEL_VECTORS 2
#define HAS_BF16_DOT 0
#define WEIGHT_STREAMS(rows) ((rows) == 1 ? 8 : 2)
#define PREFETCH_WEIGHTS __builtin_prefetch
#include "vector_types.h"

INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, b); }
INLINE bool vec_any(ivec mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

INLINE float vec_largest(vec v) {
  v = vec_max(v, SHUFFLE(v, v, 2, 3, 0, 1));
  return vec_max(v, SHUFFLE(v, v, 1, 0, 3, 2))[0];
}

INLINE ivec vec_dot_words(ivec a, ivec b, ivec c) {
  return c + ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16) + (a >> 16) * (b >> 16);
}

#define ZIP_LOW(a, b) SHUFFLE(a, b, 0, 4, 1, 5)
#define ZIP_HIGH(a, b) SHUFFLE(a, b, 2, 6, 3, 7)
#include "vector_generic.h"

#include "all_kernels.h"

const Kernels portable_kernels = KERNELS("portable");
