// The entry points that library.py calls.
#include <stdlib.h>

#include "kernels.h"

#define EXPORT __attribute__((visibility("default")))

typedef struct {
  const Kernels *kernels;
  Pool *pool;
} Context;

static const Kernels *supported_kernels(int index) {
#if defined(__x86_64__)
  // On Intel, a dot product of bfloat16 pairs takes twice as long as the two FMAs that it replaces.
  const bool is_intel = __builtin_cpu_is("intel");
  const Kernels *const fastest_first[] = {is_intel ? &avx512_kernels : &avx512_bf16_kernels,
                                          is_intel ? &avx512_bf16_kernels : &avx512_kernels, &avx2_kernels,
                                          &portable_kernels};
#else
  const Kernels *const fastest_first[] = {&portable_kernels};
#endif
  for (size_t i = 0; i < sizeof fastest_first / sizeof *fastest_first; i++)
    if (fastest_first[i]->is_supported() && index-- == 0) return fastest_first[i];
  return NULL;
}

// Names the instruction sets that this CPU runs, from index 0, the fastest. Null follows the last.
EXPORT const char *pdserve_isa(int index) {
  const Kernels *kernels = supported_kernels(index);
  return kernels ? kernels->name : NULL;
}

EXPORT Context *pdserve_open(int index) {
  Context *context = malloc(sizeof *context);
  if (!context) return NULL;
  *context = (Context){supported_kernels(index), pool_create()};
  if (context->pool) return context;
  free(context);
  return NULL;
}

EXPORT void pdserve_close(Context *context) {
  pool_destroy(context->pool);
  free(context);
}

EXPORT int pdserve_panel_width(const Context *context) { return context->kernels->panel_width; }

EXPORT void pdserve_set_threads(Context *context, int count) { pool_set_threads(context->pool, count); }

static Status run_command(const Kernels *kernels, Pool *pool, Opcode opcode, const void *op) {
  switch (opcode) {
    case OP_PACK: return pack(op, kernels->panel_width);
    case OP_EMBED: return embed(op, kernels->panel_width);
    case OP_COPY_ROWS: return copy_rows(op);
    case OP_LINEAR: return kernels->linear(pool, op);
    case OP_RMS_NORM: return kernels->rms_norm(pool, op);
    case OP_ROPE_AND_CACHE: return kernels->rope_and_cache(pool, op);
    case OP_ATTENTION: return kernels->attention(pool, op);
    case OP_SAMPLE: return kernels->sample(pool, op);
    case OP_LOGPROBS: return kernels->logprobs(pool, op);
    case OP_ADD: return add(op);
    case OP_WRITE_RING: return write_ring(op);
    case OP_ROUTE: return route(pool, op);
    case OP_EXPERTS: return kernels->experts(pool, op);
    case OP_LOW_RANK: return kernels->low_rank(pool, op);
    case OP_BUILD_BATCH: return build_batch(op);
    case OP_ADJUST_LOGITS: return adjust_logits(op);
    case OP_ADVANCE: return advance(op);
  }
  abort();
}

// Stops at the first command that fails, and returns opcode << 8 | status for it. Otherwise 0.
EXPORT int pdserve_run(Context *context, const char *commands, size_t bytes) {
  for (const char *next = commands; next < commands + bytes;) {
    const Header *header = (const Header *)next;
    Status status = run_command(context->kernels, context->pool, header->opcode, header + 1);
    if (status != OK) return header->opcode << 8 | status;
    next += sizeof *header + header->argument_bytes;
  }
  return 0;
}
