// Ops that only move or add values: into the packed layout (see Matrix), out of it, and between rows.
#include "kernels.h"

// Where a column starts, in elements.
static int64_t column_start(const Matrix *matrix, int64_t panel_width, int64_t panel, int64_t column) {
  int64_t pair = matrix->format == WEIGHTS_BF16 ? 2 : 1;
  return panel * panel_width * round_up(matrix->inputs, pair) + column * pair;
}

static int64_t pair_offset(int64_t input, int64_t panel_width) {
  return (input & ~1) * panel_width + (input & 1);
}

// The destination starts as zeros, which are the padding.
Status pack(const Pack *op, int64_t panel_width) {
  const Matrix matrix = op->matrix;
  int64_t width = panel_width / op->parts;
  for (int64_t output = 0; output < matrix.outputs; output++) {
    int64_t start = column_start(&matrix, panel_width, output / width, op->part * width + output % width);
    for (int64_t input = 0; input < matrix.inputs; input++) {
      int64_t at = output * op->source_stride + input;
      float value = op->source_is_bf16 ? from_bf16(((bf16 *)op->source)[at]) : ((float *)op->source)[at];
      if (matrix.format == WEIGHTS_BF16)
        ((bf16 *)matrix.data)[start + pair_offset(input, panel_width)] = to_bf16(value);
      else
        ((float *)matrix.data)[start + input * panel_width] = value;
    }
  }
  return OK;
}

static void unpack_int8(float *out, const Matrix *table, int64_t panel_width, int64_t output) {
  const int64_t group_bytes = panel_width * (GROUP_INPUTS + sizeof(uint16_t)), column = output % panel_width;
  const char *panel = table->data;
  panel += output / panel_width * divide_up(table->inputs, GROUP_INPUTS) * group_bytes;
  for (int64_t input = 0; input < table->inputs; input++) {
    const uint16_t *scales = (const uint16_t *)(panel + input / GROUP_INPUTS * group_bytes);
    const int8_t *values = (const int8_t *)(scales + panel_width) + 2 * column;
    out[input] = from_half(scales[column]) * values[pair_offset(input % GROUP_INPUTS, panel_width)];
  }
}

Status embed(const Embed *op, int64_t panel_width) {
  const Matrix table = op->table;
  if (!all_below(op->ids, op->rows, table.outputs)) return BAD_INDEX;
  for (int64_t row = 0; row < op->rows; row++) {
    float *out = op->out.data + row * op->out.stride;
    if (table.format == WEIGHTS_INT8) {
      unpack_int8(out, &table, panel_width, op->ids[row]);
      continue;
    }
    int64_t start = column_start(&table, panel_width, op->ids[row] / panel_width, op->ids[row] % panel_width);
    for (int64_t input = 0; input < table.inputs; input++)
      out[input] = table.format == WEIGHTS_BF16
                       ? from_bf16(((bf16 *)table.data)[start + pair_offset(input, panel_width)])
                       : ((float *)table.data)[start + input * panel_width];
  }
  return OK;
}

Status copy_rows(const CopyRows *op) {
  if (op->index && !all_below(op->index, op->rows, op->source_rows)) return BAD_INDEX;
  for (int64_t row = 0; row < op->rows && op->width; row++) {
    const float *source = op->x.data + (op->index ? op->index[row] : row) * op->x.stride;
    memcpy(op->out.data + row * op->out.stride, source, op->width * sizeof(float));
  }
  return OK;
}

Status write_ring(const WriteRing *op) {
  const Cache ring = op->ring;
  if (!all_below(op->row_sequences, op->rows, op->sequences)) return BAD_INDEX;
  const int64_t bytes = ring.head_dim * ring.value_bytes;
  for (int64_t row = 0; row < op->rows; row++) {
    const int64_t sequence = op->row_sequences[row], position = op->positions[row], slot = op->slots[sequence];
    if (slot < 0 || slot >= ring.pages || position < 0) return BAD_INDEX;
    if (position < op->lengths[sequence] - ring.page_tokens) continue;
    for (int64_t head = 0; head < ring.kv_heads; head++) {
      int64_t to = slot * ring.page_stride * ring.value_bytes, from = (row * ring.kv_heads + head) * bytes;
      to += (head * ring.page_tokens + position % ring.page_tokens) * bytes;
      memcpy(ring.keys + to, op->staged_keys + from, bytes);
      memcpy(ring.values + to, op->staged_values + from, bytes);
    }
  }
  return OK;
}

Status add(const Add *op) {
  const float scale = op->scale;
  for (int64_t row = 0; row < op->rows; row++) {
    float *out = op->out.data + row * op->out.stride;
    const float *x = op->x.data + row * op->x.stride, *y = op->y.data ? op->y.data + row * op->y.stride : NULL;
    for (int64_t i = 0; i < op->width; i++) out[i] = (y ? x[i] + y[i] : x[i]) * scale;
  }
  return OK;
}
