// Log-softmax of one chosen column and of the best few. A task is one row.
#pragma once
#include "logits.h"

// An insertion sort, which nearly every vector of logits skips. Of equal logits the lower column wins.
static void find_best(int32_t *ids, float *values, int64_t top, const float *logits, int64_t columns) {
  int64_t found = 0;
  for (int64_t at = 0; at < columns; at += LANES) {
    if (found == top && !vec_any(load_logits(logits, at, columns) > values[top - 1])) continue;
    for (int64_t column = at; column < min(at + LANES, columns); column++) {
      float logit = clean_logit(logits[column]);
      if (found == top && logit <= values[top - 1]) continue;
      int64_t place = found < top ? found++ : top - 1;
      for (; place > 0 && values[place - 1] < logit; place--) {
        ids[place] = ids[place - 1];
        values[place] = values[place - 1];
      }
      ids[place] = column;
      values[place] = logit;
    }
  }
}

static void logprobs_task(const void *job, int64_t row, int thread) {
  const Logprobs *op = job;
  const float *logits = op->logits.data + row * op->logits.stride;
  float peak = largest_logit(logits, op->columns);
  double log_total = log(weigh_logits(NULL, logits, op->columns, peak, 1));
  op->chosen[row] = (double)clean_logit(logits[op->tokens[row]]) - peak - log_total;
  if (!op->top) return;
  float *values = op->top_values + row * op->top;
  find_best(op->top_ids + row * op->top, values, op->top, logits, op->columns);
  for (int64_t i = 0; i < op->top; i++) values[i] = (double)values[i] - peak - log_total;
}

static Status logprobs(Pool *pool, const Logprobs *op) {
  if (!all_below(op->tokens, op->rows, op->columns)) return BAD_INDEX;
  pool_run(pool, logprobs_task, op, op->rows, op->rows * op->columns * LOGIT_COST);
  return OK;
}
