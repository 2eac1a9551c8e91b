// AVX-512, with bfloat16 weights widened to float32.
#include <float.h>
#include <math.h>

#include "kernels.h"

#if defined(__x86_64__)
#define FEATURES "avx512f,avx512bw,avx512dq,avx512vnni"
#define HAS_BF16_DOT 0
#define WEIGHT_STREAMS(rows) 4  // tuned on Emerald Rapids
#define PREFETCH_WEIGHTS prefetch_to_l2
#include "avx512.h"

const Kernels avx512_kernels = KERNELS("avx512");
#endif
