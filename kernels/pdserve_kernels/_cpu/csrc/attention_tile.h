// The arithmetic of attention on one tile of keys: staging as float32, and the two products.
#pragma once

// Tiles start at multiples of KEY_TILE, whatever the batch and the page size.
enum { KEY_TILE = 64 };

// Transposes keys [first, end), both multiples of LANES, into staged[head_dim][KEY_TILE].
static void stage_keys(float *staged, const char *const *rows, int first, int end, const Cache *cache) {
  const int64_t head_dim = cache->head_dim;
  for (int key = first; key < end; key += LANES) {
    vec columns[LANES];
    int64_t dim = 0;
    if (!cache->is_bf16) {
      for (; dim < head_dim; dim += LANES) {
        vec_load_columns(columns, rows + key, dim * sizeof(float));
        UNROLLED for (int i = 0; i < LANES; i++) vec_store(staged + (dim + i) * KEY_TILE + key, columns[i]);
      }
      continue;
    }
    for (; dim + 2 * LANES <= head_dim; dim += 2 * LANES) {
      vec_load_columns(columns, rows + key, dim * sizeof(bf16));
      UNROLLED for (int i = 0; i < LANES; i++) {
        vec_store(staged + (dim + 2 * i) * KEY_TILE + key, vec_from_pairs(columns[i], 0));
        vec_store(staged + (dim + 2 * i + 1) * KEY_TILE + key, vec_from_pairs(columns[i], 1));
      }
    }
    for (; dim < head_dim; dim++)  // only with 16 lanes, when head_dim is an odd multiple of 16
      for (int i = key; i < key + LANES; i++)
        staged[dim * KEY_TILE + i] = from_bf16(((const bf16 *)rows[i])[dim]);
  }
}

// Copies values [first, end) into staged[KEY_TILE][head_dim].
static void stage_values(float *staged, const char *const *rows, int first, int end, const Cache *cache) {
  const int64_t head_dim = cache->head_dim;
  const bool is_bf16 = cache->is_bf16;
  for (int key = first; key < end; key++) {
    const char *row = rows[key];
    for (int64_t dim = 0; dim < head_dim; dim += 16)
      UNROLLED for (int i = 0; i < 16; i += LANES)
        vec_store(staged + key * head_dim + dim + i, is_bf16 ? vec_load_bf16((const bf16 *)row + dim + i)
                                                             : vec_load((const float *)row + dim + i));
  }
}

// Cache rows to request from memory during a product, a line with each step.
typedef struct {
  const char *const *next, *const *end;
} Lines;

// out = out * rescale + a @ b, or just a @ b without `rescale`. Sums run in ascending order of depth.
typedef struct {
  Rows out, a, b;
  const float *rescale;
  int64_t depth;
} Product;

INLINE void product_tile(const Product *p, int64_t row, int64_t column, int rows, int vectors, Lines *lines) {
  vec sums[TILE_ROWS][4] = {0};
  float *out = p->out.data + row * p->out.stride + column;
  const float *a = p->a.data + row * p->a.stride, *b = p->b.data + column;
  const int64_t out_stride = p->out.stride, a_stride = p->a.stride, b_stride = p->b.stride;
  if (p->rescale)
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < vectors; v++)
        sums[r][v] = vec_load(out + r * out_stride + v * LANES) * p->rescale[row + r];
  Lines ahead = *lines;
  for (const float *end = a + p->depth; a < end; a++, b += b_stride) {
    if (ahead.next < ahead.end) __builtin_prefetch(*ahead.next++);
    UNROLLED for (int r = 0; r < rows; r++)
      UNROLLED for (int v = 0; v < vectors; v++)
        sums[r][v] = vec_fma(vec_splat(a[r * a_stride]), vec_load(b + v * LANES), sums[r][v]);
  }
  *lines = ahead;
  UNROLLED for (int r = 0; r < rows; r++)
    UNROLLED for (int v = 0; v < vectors; v++) vec_store(out + r * out_stride + v * LANES, sums[r][v]);
}

INLINE void product_rows(const Product *p, int64_t row, int rows, int64_t width, Lines *lines) {
  int64_t column = 0;
  if (rows * 4 <= TILE_ROWS * PANEL_VECTORS)
    for (; column + 4 * LANES <= width; column += 4 * LANES) product_tile(p, row, column, rows, 4, lines);
  for (; column + 2 * LANES <= width; column += 2 * LANES) product_tile(p, row, column, rows, 2, lines);
  if (column < width) product_tile(p, row, column, rows, 1, lines);
}

// `width` is a multiple of LANES.
static __attribute__((noinline)) void product(const Product *p, int64_t rows, int64_t width, Lines *lines) {
  for (int64_t row = 0; row < rows; row += TILE_ROWS) {
#define SHAPE(ROWS) \
  if (min(rows - row, TILE_ROWS) == ROWS) product_rows(p, row, ROWS, width, lines);
    SHAPE(6) SHAPE(5) SHAPE(4) SHAPE(3) SHAPE(2) SHAPE(1)
#undef SHAPE
  }
}
