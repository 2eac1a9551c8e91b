// Gumbel-max as a race: a token arrives at time exponential / weight, and the first one wins.
//
// Top-p needs no sort. The winner is in the nucleus if the tokens that sort above it weigh less than
// top_p. If they weigh more, the nucleus lies among them, and they race again with the same noise.
#pragma once
#include "logits.h"

typedef struct {
  const Sample *op;
  float *weights;  // a row of whole vectors for each thread
} SampleJob;

typedef struct {
  const float *logits;
  float *weights;  // 1 for the best token, and 0 for those that are out
  int64_t columns;
} Field;

// The tokens above a sort key have a higher logit, or the same logit and a lower column.
typedef struct {
  float logit;
  int32_t column;
} SortKey;

static inline uint64_t splitmix64(uint64_t state, uint64_t index) {
  uint64_t bits = state + (index + 1) * UINT64_C(0x9E3779B97F4A7C15);
  bits = (bits ^ bits >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
  bits = (bits ^ bits >> 27) * UINT64_C(0x94D049BB133111EB);
  return bits ^ bits >> 31;
}

// The winning column among weights of at least `lightest`, which is above 0 and at most 1.
static int32_t race(Field field, float lightest, uint64_t stream, const int32_t *token_ids) {
  double best_time = INFINITY;
  int32_t winner = 0;
  for (int64_t at = 0; at < field.columns; at += LANES) {
    if (!vec_any(vec_load(field.weights + at) >= lightest)) continue;
    for (int64_t column = at; column < min(at + LANES, field.columns); column++) {
      uint64_t bits = splitmix64(stream, token_ids ? token_ids[column] : column);
      double uniform = ((int64_t)(bits >> 12) + 0.5) * 0x1p-52, weight = field.weights[column];
      // The exponential is at least the uniform, so few tokens need its logarithm.
      if (uniform >= best_time * weight || weight < lightest) continue;
      double time = -log1p(-uniform) / weight;
      if (time < best_time) best_time = time, winner = column;
    }
  }
  return winner;
}

// Returns the weight that is left.
static double keep_above(Field field, SortKey key) {
  double total = 0;
  for (int64_t block = 0; block < field.columns; block += SUM_BLOCK) {
    vec sum = {0};
    for (int64_t at = block; at < min(block + SUM_BLOCK, field.columns); at += LANES) {
      vec logits = load_logits(field.logits, at, field.columns);
      ivec is_above = (logits > key.logit) | ((logits == key.logit) & (vec_count_from(at) < key.column));
      vec kept = (vec)(is_above & (ivec)vec_load(field.weights + at));
      vec_store(field.weights + at, kept);
      sum += kept;
    }
    total += vec_sum(sum);
  }
  return total;
}

static int64_t count_at_least(Field field, float logit) {
  ivec counts = {0};
  for (int64_t at = 0; at < field.columns; at += LANES)
    counts -= vec_load_some(field.logits + at, field.columns - at, -INFINITY) >= logit;
  int64_t count = 0;
  for (int i = 0; i < LANES; i++) count += counts[i];
  return count;
}

// Numbers the floats in their order, with 0 for zero and 0x7F800000 for infinity.
static float nth_float(int64_t n) { return n < 0 ? -float_from_bits(-n) : float_from_bits(n); }

// The sort key that has `k` tokens above it, by bisection.
static SortKey key_after(Field field, int64_t k) {
  int64_t low = -0x7F800000, high = 0x7F800000, above_high = 0;
  while (high - low > 1) {
    int64_t middle = low + (high - low) / 2, count = count_at_least(field, nth_float(middle));
    if (count == k) return (SortKey){nth_float(middle), field.columns};
    if (count > k)
      low = middle;
    else
      high = middle, above_high = count;
  }
  SortKey key = {nth_float(low), 0};
  for (int64_t ties = k - above_high; ties && key.column < field.columns; key.column++)
    ties -= field.logits[key.column] == key.logit;
  return key;
}

static int32_t first_column_of(Field field, float logit) {
  int64_t column = 0;
  while (column < field.columns && !vec_any(load_logits(field.logits, column, field.columns) == logit))
    column += LANES;
  while (column < field.columns - 1 && clean_logit(field.logits[column]) != logit) column++;
  return min(column, field.columns - 1);
}

static int32_t sample_column(const Sample *op, int64_t row, Field field) {
  float peak = largest_logit(field.logits, field.columns);
  float temperature = op->temperature[row], top_p = op->top_p[row];
  if (!(temperature > 0) || !isfinite(peak)) return first_column_of(field, peak);

  double total = weigh_logits(field.weights, field.logits, field.columns, peak, fminf(temperature, FLT_MAX));
  if (op->top_k[row] > 0 && op->top_k[row] < field.columns)
    total = keep_above(field, key_after(field, op->top_k[row]));

  // Tokens this light cannot make up the mass that top-p drops, even all together.
  float outside_nucleus = 0.99 * (1 - top_p) * total / field.columns;
  float lightest = fminf(1, fmaxf(FLT_MIN, fmaxf(op->min_p[row], outside_nucleus)));
  uint64_t stream = splitmix64(splitmix64(op->seed[row], 0), op->position[row]);
  for (;;) {
    int32_t winner = race(field, lightest, stream, op->token_ids);
    if (!(top_p < 1)) return winner;
    double above = keep_above(field, (SortKey){field.logits[winner], winner});
    if (above == 0 || above < top_p * total) return winner;
  }
}

static void sample_task(const void *argument, int64_t row, int thread) {
  const SampleJob *job = argument;
  const Sample *op = job->op;
  float *weights = job->weights + thread * round_up(op->columns, LANES);
  int32_t column =
      sample_column(op, row, (Field){op->logits.data + row * op->logits.stride, weights, op->columns});
  op->out[row] = op->token_ids ? op->token_ids[column] : column;
}

static Status sample(Pool *pool, const Sample *op) {
  SampleJob job = {op,
                   pool_scratch(pool, pool_capacity(pool) * round_up(op->columns, LANES) * sizeof(float))};
  if (!job.weights) return NO_MEMORY;
  pool_run(pool, sample_task, &job, op->rows, op->rows * op->columns * LOGIT_COST);
  return OK;
}
