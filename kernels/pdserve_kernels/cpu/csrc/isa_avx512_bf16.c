// AVX-512, with dot products of bfloat16 pairs.
#include <float.h>
#include <math.h>

#include "kernels.h"

#if defined(__x86_64__)
#define FEATURES "avx512f,avx512bw,avx512dq,avx512vnni,avx512bf16"
#define HAS_BF16_DOT 1
#define WEIGHT_STREAMS(rows) 1  // tuned on Zen 5
#define PREFETCH_WEIGHTS __builtin_prefetch
#include "avx512.h"

const Kernels avx512_bf16_kernels = KERNELS("avx512_bf16");
#endif
