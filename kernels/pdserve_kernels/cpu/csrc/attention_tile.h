// The arithmetic of attention on one tile of keys: transposing the keys, and the two products.
#pragma once

// Tiles start at multiples of KEY_TILE, whatever the batch and the page size.
enum { KEY_TILE = 64 };

// Transposes keys [first, end), both multiples of LANES, into staged[head_dim][KEY_TILE].
static void stage_keys(float *staged, const char *const *rows, int first, int end, const Cache *cache) {
  const int64_t head_dim = cache->head_dim;
  for (int key = first; key < end; key += LANES) {
    vec columns[LANES];
    int64_t dim = 0;
    if (cache->value_bytes == sizeof(float)) {
      for (; dim < head_dim; dim += LANES) {
        vec_load_columns(columns, rows + key, dim * sizeof(float));
        unrolled_for (int i = 0; i < LANES; i++) vec_store(staged + (dim + i) * KEY_TILE + key, columns[i]);
      }
      continue;
    }
    for (; dim + 2 * LANES <= head_dim; dim += 2 * LANES) {
      vec_load_columns(columns, rows + key, dim * sizeof(bf16));
      unrolled_for (int i = 0; i < LANES; i++) {
        vec_store(staged + (dim + 2 * i) * KEY_TILE + key, vec_from_pairs(columns[i], 0));
        vec_store(staged + (dim + 2 * i + 1) * KEY_TILE + key, vec_from_pairs(columns[i], 1));
      }
    }
    for (; dim < head_dim; dim++)  // only with 16 lanes, when head_dim is an odd multiple of 16
      for (int i = key; i < key + LANES; i++)
        staged[dim * KEY_TILE + i] = from_bf16(((const bf16 *)rows[i])[dim]);
  }
}

// Cache rows to request from memory during a product. A register tile takes its own width of each.
typedef struct {
  const char *const *rows;  // KEY_TILE of them
  int64_t offset, row_bytes;
} Prefetch;

// SCORES: out = a @ staged. Otherwise: out = out * rescale + a @ values, read from the cache.
typedef enum { SCORES, MIX_FLOAT32, MIX_BF16 } ProductKind;

// Every sum runs in ascending order of depth.
typedef struct {
  Rows out;
  const float *a;  // rows of MAX_HEAD_DIM for SCORES, or else of KEY_TILE: constants keep the loop short
  int64_t rows, depth, width;  // the width is a multiple of LANES
  const float *staged, *rescale;
  const char *const *values;
  Prefetch ahead;
} Product;

// MIX_BF16 splits pairs, which is the cheapest way to widen them. So in its result, each whole run of
// 2 * LANES dimensions holds the even ones first.
INLINE vec load_operand(const char *b, int v, int vectors, ProductKind kind) {
  if (kind != MIX_BF16) return vec_load(b + v * sizeof(vec));
  return vectors == 1 ? vec_load_bf16((const bf16 *)b)
                      : vec_from_pairs(vec_load(b + v / 2 * sizeof(vec)), v % 2);
}

INLINE void product_tile(Product *product, int64_t row, int64_t column, int rows, int vectors,
                         ProductKind kind) {
  const Product p = *product;
  float *out = p.out.data + row * p.out.stride + column;
  const int64_t a_stride = kind == SCORES ? MAX_HEAD_DIM : KEY_TILE;
  const float *a = p.a + row * a_stride;
  const int ahead_bytes = round_up(vectors * LANES * sizeof(bf16), CACHE_LINE);
  vec sums[TILE_ROWS][4] = {0};
  if (kind != SCORES)
    unrolled_for (int r = 0; r < rows; r++)
      unrolled_for (int v = 0; v < vectors; v++)
        sums[r][v] = vec_load(out + r * p.out.stride + v * LANES) * p.rescale[row + r];
  int64_t step = 0;
  do {
    unrolled_for (int line = 0; line < ahead_bytes; line += CACHE_LINE)
      prefetch_to_l2(p.ahead.rows[step & (KEY_TILE - 1)] + p.ahead.offset + line);
    const char *b = kind == SCORES
                        ? (const char *)(p.staged + step * KEY_TILE + column)
                        : p.values[step] + column * (kind == MIX_BF16 ? sizeof(bf16) : sizeof(float));
    unrolled_for (int v = 0; v + 1 < vectors; v += 2) {
      const vec w[] = {load_operand(b, v, vectors, kind), load_operand(b, v + 1, vectors, kind)};
      unrolled_for (int r = 0; r < rows; r++) vec_fma_twice(&sums[r][v], a + r * a_stride, w);
    }
    if (vectors == 1)
      unrolled_for (int r = 0; r < rows; r++)
        sums[r][0] = vec_fma(vec_splat(a[r * a_stride]), load_operand(b, 0, 1, kind), sums[r][0]);
    a++;
    FORGET(a);
  } while (++step < p.depth);
  unrolled_for (int r = 0; r < rows; r++)
    unrolled_for (int v = 0; v < vectors; v++) vec_store(out + r * p.out.stride + v * LANES, sums[r][v]);
  if (p.ahead.offset + ahead_bytes < p.ahead.row_bytes) product->ahead.offset += ahead_bytes;
}

INLINE void product_rows(Product *p, int64_t row, int rows, ProductKind kind) {
  int64_t column = 0;
  if (rows * 4 <= TILE_ROWS * PANEL_VECTORS)
    for (; column + 4 * LANES <= p->width; column += 4 * LANES) product_tile(p, row, column, rows, 4, kind);
  for (; column + 2 * LANES <= p->width; column += 2 * LANES) product_tile(p, row, column, rows, 2, kind);
  if (column < p->width) product_tile(p, row, column, rows, 1, kind);
}

#define DEFINE_PRODUCTS(R)                                                                           \
  static void product_scores_##R(Product *p, int64_t row) { product_rows(p, row, R, SCORES); }       \
  static void product_float32_##R(Product *p, int64_t row) { product_rows(p, row, R, MIX_FLOAT32); } \
  static void product_bf16_##R(Product *p, int64_t row) { product_rows(p, row, R, MIX_BF16); }
#define LIST_PRODUCTS(R) [R] = {product_scores_##R, product_float32_##R, product_bf16_##R},
#define EACH_HEIGHT(DO) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6)

EACH_HEIGHT(DEFINE_PRODUCTS)

static void run_product(Product *p, ProductKind kind) {
  static void (*const BY_HEIGHT[TILE_ROWS + 1][3])(Product *, int64_t) = { EACH_HEIGHT(LIST_PRODUCTS) };
  for (int64_t row = 0; row < p->rows; row += TILE_ROWS)
    BY_HEIGHT[min(p->rows - row, TILE_ROWS)][kind](p, row);
}
