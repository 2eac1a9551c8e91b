// Vector helpers that are the same for every instruction set.
#pragma once

// The first `count` lanes, or all. The others read as `fill`.
INLINE vec vec_load_some(const float *from, int64_t count, float fill) {
  if (count >= LANES) return vec_load(from);
  float lanes[LANES];
  for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : fill;
  return vec_load(lanes);
}

INLINE void vec_store_some(float *to, vec value, int64_t count) {
  if (count >= LANES)
    vec_store(to, value);
  else
    for (int i = 0; i < count; i++) to[i] = value[i];
}

// A 32-bit lane holds a pair of bfloat16 values. `which` is 0 for the first in memory.
INLINE vec vec_from_pairs(vec pairs, int which) {
  return (vec)(which ? (uvec)pairs & 0xFFFF0000 : (uvec)pairs << 16);
}

// As from_half does.
INLINE vec vec_load_half(const uint16_t *from) { return (vec)((uvec)vec_load_bf16(from) >> 3) * 0x1p112f; }

INLINE uvec vec_load_bytes(const uint8_t *from) {
  uint32_t lanes[LANES];
  for (int i = 0; i < LANES; i++) lanes[i] = from[i];
  return (uvec)vec_load(lanes);
}

// Decodes the float of `bits` bits at the bottom of each lane, which has no NaN. It takes every code for a
// normal number and then mends the subnormal ones, since a CPU is slow to multiply those.
INLINE vec vec_from_narrow(uvec codes, int bits, int mantissa, int bias) {
  const uvec size = (codes & ((1 << (bits - 1)) - 1)) << (23 - mantissa);
  const vec negated = (vec)(size + (0x80000000 + ((127 - bias) << 23)));
  const vec least_normal = vec_splat(float_from_bits((128 - bias) << 23));
  const vec mended = vec_max(negated, vec_fma(negated, vec_splat(2), least_normal));
  return (vec)((uvec)mended ^ (~codes << (32 - bits) & 0x80000000));
}

INLINE vec vec_from_e4m3(uvec codes) { return vec_from_narrow(codes, 8, 3, 7); }
INLINE vec vec_from_e2m1(uvec codes) { return vec_from_narrow(codes, 4, 1, 1); }

INLINE ivec vec_count_from(int32_t first) {
  ivec lanes;
  unrolled_for (int i = 0; i < LANES; i++) lanes[i] = i;
  return lanes + first;
}

INLINE float vec_sum(vec value) {
  unrolled_for (int half = LANES / 2; half; half /= 2)
    unrolled_for (int i = 0; i < half; i++) value[i] += value[i + half];
  return value[0];
}

// Within about 2e-7 of e^x, for x up to 88. Exactly 1 at 0, and exactly 0 below -87.
INLINE vec vec_exp(vec x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n into the low bits; 127 is the exponent's bias.
  const vec rounder = vec_splat(0x1.8p23f + 127);
  vec biased = vec_fma(x, vec_splat(1.44269504f), rounder), n = biased - rounder;
  vec r = vec_fma(n, vec_splat(2.12194440e-4f), vec_fma(n, vec_splat(-0.693359375f), x));
  vec series = vec_splat(1.0f / 720);
  const float coefficients[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  unrolled_for (int i = 0; i < 6; i++) series = vec_fma(series, r, vec_splat(coefficients[i]));
  return (vec)(~(x < -87.0f) & (ivec)(series * (vec)((uvec)biased << 23)));
}
