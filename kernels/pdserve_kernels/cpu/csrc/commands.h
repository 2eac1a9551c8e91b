// The arguments of each op, as ops.py writes them. Every field takes 8 bytes, so nothing is padded.
// Python has checked shapes and types. Indices live in tensors, so the ops check those as they run.
#pragma once
#include <stdint.h>

typedef enum { OK, BAD_INDEX, BAD_BATCH, NO_MEMORY } Status;

typedef enum {
  OP_PACK,
  OP_EMBED,
  OP_COPY_ROWS,
  OP_LINEAR,
  OP_RMS_NORM,
  OP_ROPE_AND_CACHE,
  OP_ATTENTION,
  OP_SAMPLE,
  OP_LOGPROBS,
  OP_ADD,
  OP_WRITE_RING,
  OP_ROUTE,
  OP_EXPERTS,
  OP_LOW_RANK,
  OP_BUILD_BATCH,
  OP_ADJUST_LOGITS,
  OP_ADVANCE,
} Opcode;

// A command list is a run of these, each followed by its arguments.
typedef struct {
  int64_t opcode, argument_bytes;
} Header;

// Strides count elements, here and below. An optional argument that is absent has null data.
typedef struct {
  float *data;
  int64_t stride;
} Rows;

typedef enum {
  WEIGHTS_FLOAT32,
  WEIGHTS_BF16,
  WEIGHTS_INT8,
  CODES_INT4,
  CODES_INT8,
  CODES_E2M1,
  CODES_E4M3,
} WeightFormat;

enum { GROUP_INPUTS = 32 };  // int8 weights of one output that share a scale

// Panels of `panel_width` outputs, each contiguous, and padded with zeros:
//   float32   [panels][inputs][panel_width]
//   bfloat16  [panels][inputs / 2][panel_width][2]
//   int8      [panels][groups] of float16 scales [panel_width], then [GROUP_INPUTS / 2][panel_width][2]
//   codes     [panels][groups] of float32 scales [panel_width], for integers the values of code 0 too, and
//             then words [group * bits / 32][panel_width], each with its first input in the lowest bits
// In a gated matrix, the first half of each panel is the gate and the second half is `up`.
typedef struct {
  void *data;
  int64_t format, outputs, inputs;
  int64_t group;         // the inputs whose codes share a scale
  const int32_t *order;  // optional: the input that each column of codes takes
} Matrix;

typedef struct {
  const float *weight;
  double eps;
} Norm;

// Keys and values are each [pages][kv_heads][page_tokens][head_dim], in float32, bfloat16 or e4m3.
typedef struct {
  char *keys, *values;
  int64_t value_bytes, page_stride, pages, kv_heads, page_tokens, head_dim;
} Cache;

// Fills part `part` of `parts` of every panel. int8.py and codes.py pack their own formats.
typedef struct {
  Matrix matrix;
  const void *source;
  int64_t source_stride, source_is_bf16, part, parts;
} Pack;

typedef struct {
  Rows out;
  const int32_t *ids;
  int64_t rows;
  Matrix table;
} Embed;

typedef struct {
  Rows out, x;
  const int32_t *index;  // optional
  int64_t rows, source_rows, width;
} CopyRows;

typedef enum { NO_GATE, SILU, GELU, SWIGLU_OAI } Activation;

// With an activation, the residual has the gate's columns and then the other's, and is added before it.
typedef struct {
  Rows out, x, residual;
  const float *bias;
  int64_t rows, activation;
  double soft_cap;  // 0 for none
  Matrix weight;
} Linear;

enum { ADAPTER_SLOTS = 128, MAX_PARTS = 4 };

// One adapter's share in one part of a matrix: [rank][inputs] and [rank][width], as offsets in the values.
typedef struct {
  int64_t rank, down, up;
} LowRankEntry;

typedef struct {
  Rows out, x, residual;
  const int32_t *row_sequences, *request_slots, *slots;
  int64_t slot_stride;
  const float *values;
  const LowRankEntry *index;  // [parts][ADAPTER_SLOTS]
  int64_t rows, sequences, requests, value_count, inputs, parts, widths[MAX_PARTS];
} LowRank;

typedef struct {
  Rows out, x;
  int64_t rows, width;
  Norm norm;
} RmsNorm;

typedef struct {
  Rows out, qkv, rotary;
  const int32_t *positions, *cache_locations;  // without locations, a row's is its number
  int64_t rows, heads, max_positions, rotated;
  Cache cache;
  Norm query_norm, key_norm, value_norm;
} RopeAndCache;

typedef struct {
  Rows out, queries;
  const int32_t *row_starts, *lengths, *page_table;
  int64_t table_stride, table_width, sequences, rows, heads;
  Cache cache;
  double scale;
  int64_t window, is_causal, is_anchored;  // a window of 0 hides nothing
  const float *sinks;                      // optional
  // With these the cache is a ring, and the page table has only each sequence's slot.
  const char *staged_keys, *staged_values;
} Attention;

typedef struct {
  const char *staged_keys, *staged_values;
  const int32_t *positions, *row_sequences, *lengths, *slots;
  int64_t rows, sequences;
  Cache ring;
} WriteRing;

typedef struct {
  Rows out, x, y;  // y is optional
  int64_t rows, width;
  double scale;
} Add;

typedef enum { SQRT_SOFTPLUS, SIGMOID, SOFTMAX } Scoring;

typedef struct {
  int32_t *chosen;
  float *weights;
  Rows logits;
  const float *bias, *expert_scales;  // the scales are optional
  int64_t rows, experts, top, scoring, groups, kept_groups, normalise;
  double scale;
} Route;

// Each matrix is the first expert's, and the others' follow it. A gate's outputs come before up's.
typedef struct {
  Rows out, x, residual;
  const int32_t *chosen;  // [rows][top]; without it, each row takes the only expert
  const float *weights;
  int64_t rows, top, count;
  Matrix gate_up, down;
  int64_t gate_up_bytes, down_bytes;
  const float *gate_up_bias, *down_bias;  // optional
  int64_t activation;
  double limit;
} Experts;

typedef struct {
  int32_t *out;
  Rows logits;
  int64_t rows, columns;
  const float *temperature;
  const int32_t *top_k;
  const float *top_p, *min_p;
  const uint64_t *seed;
  const int32_t *position;
  const int32_t *token_ids;  // optional
} Sample;

typedef struct {
  float *chosen;
  int32_t *top_ids;
  float *top_values;
  Rows logits;
  const int32_t *tokens;
  int64_t rows, columns, top;
} Logprobs;

// A request table and the buffers of a step, which requests.py describes once for all ops on them.
typedef struct {
  int64_t slots, table_stride, pages, page_tokens, vocabulary, most_rows, most_sequences, most_samples;
  int32_t *table, *by_token, *page_table, *row_starts;
  int32_t *positions, *cache_locations, *row_sequences, *token_ids, *following;
  int32_t *lengths, *request_slots, *first_token_ids, *last_kept;
  float *temperature, *top_p, *min_p;
  uint64_t *seed;
  int32_t *top_k, *position, *sample_rows, *sample_slots, *sample_drafts, *sample_masks;
} Step;

typedef struct {
  int32_t slot, rows, samples, start, given_start, given_count, first_row, first_sample, first_given;
} Entry;

typedef struct {
  const Step *step;
  const Entry *entries;
  const int32_t *given;
  int64_t count, given_count, sample_stride, filler;
} BuildBatch;

typedef struct {
  const Step *step;
  Rows logits;
  const uint32_t *masks;
  int64_t mask_stride, mask_count, rows, first;
} AdjustLogits;

typedef struct {
  const Step *step;
  int32_t *kept;
  const Entry *entries;
  const int32_t *sampled;
  int64_t stride, samples, count;
} Advance;
