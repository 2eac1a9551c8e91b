// Chooses each row's experts, and weighs them.
#include <math.h>

#include "kernels.h"

typedef enum { BARRED, ALLOWED, PICKED } Standing;

// Picks the `count` best of the allowed ratings. The lower index wins a tie.
static void pick(const float *ratings, char *standings, int64_t size, int64_t count) {
  while (count--) {
    int64_t best = 0;
    for (int64_t i = 1; i < size; i++)
      if (standings[i] == ALLOWED && (standings[best] != ALLOWED || ratings[i] > ratings[best])) best = i;
    standings[best] = PICKED;
  }
}

static float or_lowest(float rating) { return isnan(rating) ? -INFINITY : rating; }

static void score(const Route *op, const float *logits, double *scores, float *ratings) {
  double peak = -INFINITY, total = 0;
  for (int64_t i = 0; i < op->experts; i++) {
    const double x = logits[i];
    if (op->scoring == SOFTMAX)
      peak = fmax(peak, scores[i] = logits[i] + op->bias[i]);
    else
      scores[i] = op->scoring == SIGMOID ? 1 / (1 + exp(-x)) : sqrt(fmax(x, 0) + log1p(exp(-fabs(x))));
    ratings[i] = or_lowest(op->scoring == SOFTMAX ? scores[i] : scores[i] + op->bias[i]);
  }
  if (op->scoring != SOFTMAX) return;
  for (int64_t i = 0; i < op->experts; i++) total += scores[i] = exp(scores[i] - peak);
  for (int64_t i = 0; i < op->experts; i++) scores[i] /= total;
}

static void bar_worst_groups(const Route *op, const float *ratings, char *standings) {
  const int64_t size = op->experts / op->groups;
  float sums[op->groups];
  char groups[op->groups];
  for (int64_t group = 0; group < op->groups; group++) {
    float first = -INFINITY, second = -INFINITY;
    for (int64_t i = group * size; i < (group + 1) * size; i++) {
      second = fmaxf(second, fminf(first, ratings[i]));
      first = fmaxf(first, ratings[i]);
    }
    sums[group] = or_lowest(first + second);
    groups[group] = ALLOWED;
  }
  pick(sums, groups, op->groups, op->kept_groups);
  for (int64_t group = 0; group < op->groups; group++)
    if (groups[group] != PICKED) memset(standings + group * size, BARRED, size);
}

static void route_task(const void *job, int64_t row, int thread) {
  const Route *op = job;
  double scores[op->experts], total = 1e-20;  // moe.py limits the number of experts
  float ratings[op->experts];
  char standings[op->experts];
  score(op, op->logits.data + row * op->logits.stride, scores, ratings);
  memset(standings, ALLOWED, op->experts);
  if (op->kept_groups < op->groups) bar_worst_groups(op, ratings, standings);
  pick(ratings, standings, op->experts, op->top);
  for (int64_t i = 0; i < op->experts; i++) total += standings[i] == PICKED ? scores[i] : 0;
  for (int64_t i = 0, line = row * op->top; i < op->experts; i++) {
    if (standings[i] != PICKED) continue;
    const double scale = op->scale * (op->expert_scales ? op->expert_scales[i] : 1);
    op->chosen[line] = i;
    op->weights[line++] = scores[i] / (op->normalise ? total : 1) * scale;
  }
}

Status route(Pool *pool, const Route *op) {
  pool_run(pool, route_task, op, op->rows, op->rows * op->experts * 1000);
  return OK;
}
