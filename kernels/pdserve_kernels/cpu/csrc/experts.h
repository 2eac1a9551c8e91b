// A mixture of experts. A line is one row on its way through one expert. Lines are sorted by expert, and all
// experts' products run as one job, with the tasks of linear.h. A row's results are added in their order.
#pragma once
#include "linear.h"

typedef struct {
  Linear op;
  LinearJob job;
  int64_t first_task;
} ExpertProduct;

typedef struct {
  const Experts *op;
  int32_t *places;  // each line's place among the sorted ones, or -1 if its expert is not here
  int32_t *starts;  // each expert's first place
  Rows inputs, results;  // by place; both products use them in turn
  ExpertProduct *products;
  int64_t used;
} ExpertsJob;

// Returns how many lines have an expert here.
static int64_t sort_lines(ExpertsJob *job) {
  const Experts *op = job->op;
  const int64_t lines = op->rows * op->top;
  memset(job->starts, 0, (op->count + 2) * sizeof(int32_t));
  for (int64_t line = 0; line < lines; line++) {
    const int32_t expert = op->chosen ? op->chosen[line] : 0;
    job->places[line] = expert >= 0 && expert < op->count ? expert : -1;
    if (job->places[line] >= 0) job->starts[expert + 2]++;
  }
  for (int64_t expert = 0; expert < op->count; expert++) job->starts[expert + 2] += job->starts[expert + 1];
  for (int64_t line = 0; line < lines; line++)
    if (job->places[line] >= 0) job->places[line] = job->starts[job->places[line] + 1]++;
  return job->starts[op->count];
}

static void gather_task(const void *argument, int64_t row, int thread) {
  const ExpertsJob *job = argument;
  const Experts *op = job->op;
  const float *first = NULL;
  for (int64_t line = row * op->top; line < (row + 1) * op->top; line++) {
    if (job->places[line] < 0) continue;
    float *out = job->inputs.data + job->places[line] * job->inputs.stride;
    if (first)
      memcpy(out, first, prepared_stride(&op->gate_up) * sizeof(float));
    else
      prepare_row(out, op->x.data + row * op->x.stride, &op->gate_up);
    first = out;
  }
}

static void expert_product_task(const void *argument, int64_t index, int thread) {
  const ExpertsJob *job = argument;
  int64_t low = 0;
  for (int64_t high = job->used; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    *(job->products[middle].first_task <= index ? &low : &high) = middle;
  }
  linear_task(&job->products[low].job, index - job->products[low].first_task, thread);
}

static void multiply_by_experts(Pool *pool, ExpertsJob *job, Matrix weight, int64_t bytes, const float *bias) {
  int64_t tasks = 0, cost = 0;
  job->used = 0;
  for (int64_t expert = 0; expert < job->op->count; expert++) {
    const int64_t first = job->starts[expert], rows = job->starts[expert + 1] - first;
    if (!rows) continue;
    ExpertProduct *product = &job->products[job->used++];
    product->op = (Linear){.out = {job->results.data + first * job->results.stride, job->results.stride},
                           .x = {job->inputs.data + first * job->inputs.stride, job->inputs.stride},
                           .bias = bias ? bias + expert * weight.outputs : NULL,
                           .rows = rows,
                           .weight = weight};
    product->op.weight.data = (char *)weight.data + expert * bytes;
    product->job = plan_linear(&product->op);
    product->first_task = tasks;
    tasks += tasks_of(&product->job);
    cost += cost_of(&product->op);
  }
  pool_run(pool, expert_product_task, job, tasks, cost);
}

static void activate_task(const void *argument, int64_t place, int thread) {
  const ExpertsJob *job = argument;
  const int64_t width = job->op->down.inputs;
  const vec limit = vec_splat(job->op->limit);
  float *gates = job->results.data + place * job->results.stride;
  for (int64_t i = 0; i < width; i += LANES) {
    vec gate = vec_load_some(gates + i, width - i, 0), up = vec_load_some(gates + width + i, width - i, 0);
    gate = vec_select(gate > limit, limit, gate);
    up = vec_select(up > limit, limit, vec_select(up < -limit, -limit, up));
    vec_store_some(gates + i, activate(gate, up, job->op->activation), width - i);
  }
  prepare_row(job->inputs.data + place * job->inputs.stride, gates, &job->op->down);
}

static void sum_experts_task(const void *argument, int64_t row, int thread) {
  const ExpertsJob *job = argument;
  const Experts *op = job->op;
  const int64_t width = op->down.outputs;
  float *out = memset(op->out.data + row * op->out.stride, 0, width * sizeof(float));
  for (int64_t line = row * op->top; line < (row + 1) * op->top; line++) {
    if (job->places[line] < 0) continue;
    const float *result = job->results.data + job->places[line] * job->results.stride;
    const float weight = op->weights ? op->weights[line] : 1;
    for (int64_t i = 0; i < width; i++) out[i] += weight * result[i];
  }
  if (op->residual.data)
    for (int64_t i = 0; i < width; i++) out[i] += op->residual.data[row * op->residual.stride + i];
}

static Status experts(Pool *pool, const Experts *op) {
  if (!op->rows) return OK;
  const int64_t lines = op->rows * op->top, hidden = op->down.outputs;
  ExpertsJob job = {.op = op};
  job.inputs.stride = max(prepared_stride(&op->gate_up), prepared_stride(&op->down));
  job.results.stride = round_up(max(op->gate_up.outputs, hidden), LANES);
  const int64_t floats = lines * (job.inputs.stride + job.results.stride), indices = lines + op->count + 2;
  job.inputs.data = pool_scratch(pool, (floats + indices) * 4 + op->count * sizeof(ExpertProduct));
  if (!job.inputs.data) return NO_MEMORY;
  job.results.data = job.inputs.data + lines * job.inputs.stride;
  job.products = (ExpertProduct *)(job.inputs.data + floats);
  job.places = (int32_t *)(job.products + op->count);
  job.starts = job.places + lines;

  const int64_t places = sort_lines(&job);
  pool_run(pool, gather_task, &job, op->rows, lines * hidden * 4);
  if (places) {
    multiply_by_experts(pool, &job, op->gate_up, op->gate_up_bytes, op->gate_up_bias);
    pool_run(pool, activate_task, &job, places, places * op->down.inputs * 16);
    multiply_by_experts(pool, &job, op->down, op->down_bytes, op->down_bias);
  }
  pool_run(pool, sum_experts_task, &job, op->rows, lines * hidden * 4);
  return OK;
}
