// What each instruction set provides, and the ops that need none.
#pragma once
#include "commands.h"
#include "pool.h"
#include "scalar.h"

enum { MAX_HEAD_DIM = 256 };

typedef struct {
  const char *name;
  bool (*is_supported)(void);
  int64_t panel_width;
  Status (*linear)(Pool *, const Linear *);
  Status (*rms_norm)(Pool *, const RmsNorm *);
  Status (*rope_and_cache)(Pool *, const RopeAndCache *);
  Status (*attention)(Pool *, const Attention *);
  Status (*sample)(Pool *, const Sample *);
  Status (*logprobs)(Pool *, const Logprobs *);
  Status (*experts)(Pool *, const Experts *);
  Status (*low_rank)(Pool *, const LowRank *);
} Kernels;

extern const Kernels avx512_bf16_kernels, avx512_kernels, avx2_kernels, portable_kernels;

Status pack(const Pack *op, int64_t panel_width);
Status embed(const Embed *op, int64_t panel_width);
Status copy_rows(const CopyRows *op);
Status write_ring(const WriteRing *op);
Status add(const Add *op);
Status route(Pool *pool, const Route *op);
Status build_batch(const BuildBatch *op);
Status adjust_logits(const AdjustLogits *op);
Status advance(const Advance *op);
