// Passes over one row of logits, shared by sample and logprobs. NaN counts as -infinity.
#pragma once

enum {
  LOGIT_COST = 32,  // of one logit, in a matmul's multiply-adds
  SUM_BLOCK = 256,  // long sums move on to float64 this often, or the many small terms would vanish
};

INLINE float clean_logit(float logit) { return logit > -INFINITY ? logit : -INFINITY; }

INLINE vec load_logits(const float *logits, int64_t at, int64_t columns) {
  return vec_max(vec_load_some(logits + at, columns - at, -INFINITY), vec_splat(-INFINITY));
}

static float largest_logit(const float *logits, int64_t columns) {
  vec peaks = vec_splat(-INFINITY);
  for (int64_t at = 0; at < columns; at += LANES) peaks = vec_max(load_logits(logits, at, columns), peaks);
  return vec_largest(peaks);
}

// Sums exp((logit - peak) / temperature). `weights`, unless null, gets the terms, in whole vectors.
INLINE double weigh_logits(float *weights, const float *logits, int64_t columns, float peak,
                           float temperature) {
  double total = 0;
  for (int64_t block = 0; block < columns; block += SUM_BLOCK) {
    vec sum = {0};
    for (int64_t at = block; at < min(block + SUM_BLOCK, columns); at += LANES) {
      vec terms = vec_exp((load_logits(logits, at, columns) - peak) / temperature);
      if (weights) vec_store(weights + at, terms);
      sum += terms;
    }
    total += vec_sum(sum);
  }
  return total;
}
