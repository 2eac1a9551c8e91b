// Small helpers that need no particular instruction set.
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// For functions whose loop bounds are constants at each call, so that their arrays become registers.
#define INLINE static inline __attribute__((always_inline))
#define unrolled_for _Pragma("GCC unroll 16") for

// Hides a value, so that the compiler keeps nothing derived from it in scarce registers.
#define FORGET(value) __asm__ volatile("" : "+r"(value))

enum { CACHE_LINE = 64 };

typedef uint16_t bf16;

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

static inline bool all_below(const int32_t *indices, int64_t count, int64_t limit) {
  for (int64_t i = 0; i < count; i++)
    if (indices[i] < 0 || indices[i] >= limit) return false;
  return true;
}

static inline float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline float from_bf16(bf16 value) { return float_from_bits((uint32_t)value << 16); }

// A float16 that is finite and not negative. The product moves its exponent's bias to float32's.
static inline float from_half(uint16_t value) { return float_from_bits((uint32_t)value << 13) * 0x1p112f; }

// Rounds to nearest, ties to even.
static inline bf16 to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC0 : rounded;
}

// Rounds to nearest, ties to even, and saturates.
static inline uint8_t to_e4m3(float value) {
  uint32_t bits, subnormal;
  memcpy(&bits, &value, sizeof bits);
  const uint32_t size = bits & 0x7FFFFFFF, sign = bits >> 24 & 0x80;
  const float shifted = float_from_bits(size) + 0x1p14f;  // its last bit is worth the least subnormal
  memcpy(&subnormal, &shifted, sizeof subnormal);
  const uint32_t normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (120 << 3);
  if (size > 0x7F800000) return 0x7F;
  return sign | (size < 121 << 23 ? subnormal & 15 : normal < 0x7E ? normal : 0x7E);
}
