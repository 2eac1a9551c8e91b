// The kernels are written once, as headers, and each isa_*.c compiles them over its own primitives.
#pragma once
#include "vector.h"

// A tile of TILE_ROWS x PANEL_VECTORS sums stays in registers, with room left for its operands.
enum { TILE_ROWS = 6, PANEL_WIDTH = PANEL_VECTORS * LANES };

#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "logprobs.h"
#include "low_rank.h"
#include "rowwise.h"
#include "sample.h"

#define KERNELS(name) \
  { name, is_supported, PANEL_WIDTH, linear, rms_norm, rope_and_cache, attention, sample, logprobs, experts, low_rank }
