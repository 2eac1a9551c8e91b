// The ops on the request table. interface/requests.py defines them, and has the same constants.
#include <math.h>

#include "kernels.h"

enum { MAX_DRAFTS = 16, FROM_TABLE = -1, NO_MASK = -1, VOID = -2 };
enum { PENALISED = 1, BIASED = 2, IN_PROMPT = 1 << 30, STOPS = 1 << 29 };

typedef struct {
  int32_t length, token;
  float temperature;
  int32_t top_k;
  float top_p, min_p;
  uint32_t seed[2];
  float repetition, inverse_repetition, presence, frequency;
  int32_t min_length, adjusts, adapter, unused;
  int32_t drafts[MAX_DRAFTS], pages[];
} Request;

static Request *request_in(const Step *step, int64_t slot) {
  return (Request *)(step->table + slot * step->table_stride);
}

static int32_t *counts_of(const Step *step, int64_t slot) {
  return step->by_token + slot * 2 * step->vocabulary;
}

static bool is_within(int64_t first, int64_t count, int64_t size) {
  return first >= 0 && count >= 0 && first + count <= size;
}

static bool fits(const Step *step, const Entry *entry, int64_t sample_stride) {
  const int64_t samples = entry->samples ? (entry->samples - 1) * sample_stride + 1 : 0;
  return is_within(entry->slot, 1, step->slots) && is_within(0, entry->samples, entry->rows) &&
         is_within(entry->first_row, entry->rows, step->most_rows) &&
         (!samples || is_within(entry->first_sample, samples, step->most_samples));
}

// Null if the entry gives no token for that position.
static const int32_t *given_at(const BuildBatch *op, const Entry *entry, int64_t position) {
  const int64_t offset = position - entry->given_start;
  return is_within(offset, 1, entry->given_count) ? op->given + entry->first_given + offset : NULL;
}

static int32_t token_of(const BuildBatch *op, const Entry *entry, int64_t index, int64_t position) {
  const Request *request = request_in(op->step, entry->slot);
  const int32_t *given = given_at(op, entry, position);
  if (index == 0 && entry->start == FROM_TABLE) return request->token;
  if (given) return *given;
  return op->filler >= 0 ? op->filler : request->drafts[(index + MAX_DRAFTS - 1) % MAX_DRAFTS];
}

static void add_sample(const Step *step, int64_t at, int64_t slot, int64_t row, int64_t drafts) {
  const Request *request = request_in(step, slot);
  step->temperature[at] = request->temperature;
  step->top_k[at] = request->top_k;
  step->top_p[at] = request->top_p;
  step->min_p[at] = request->min_p;
  memcpy(step->seed + at, request->seed, sizeof request->seed);
  step->position[at] = step->positions[row] + 1;
  step->sample_rows[at] = row;
  step->sample_slots[at] = slot;
  step->sample_drafts[at] = drafts;
  step->sample_masks[at] = NO_MASK;
}

Status build_batch(const BuildBatch *op) {
  const Step *step = op->step;
  if (op->count > step->most_sequences) return BAD_INDEX;
  int64_t pages = 0;
  for (int64_t s = 0; s < op->count; s++) {
    const Entry *entry = op->entries + s;
    if (!fits(step, entry, op->sample_stride)) return BAD_INDEX;
    if (entry->given_count && !is_within(entry->first_given, entry->given_count, op->given_count))
      return BAD_INDEX;
    const Request *request = request_in(step, entry->slot);
    const int64_t start = entry->start == FROM_TABLE ? request->length - 1 : entry->start;
    if (!is_within(start, entry->rows, step->pages * step->page_tokens)) return BAD_INDEX;
    step->lengths[s] = start + entry->rows;
    step->request_slots[s] = entry->slot;
    step->row_starts[s] = entry->first_row;
    step->row_starts[s + 1] = entry->first_row + entry->rows;
    pages = max(pages, divide_up(step->lengths[s], step->page_tokens));
    for (int64_t i = 0; i < entry->rows; i++) {
      const int64_t row = entry->first_row + i, position = start + i;
      const int64_t drafts = i - entry->rows + entry->samples;
      const int32_t *following = given_at(op, entry, position + 1);
      step->row_sequences[row] = s;
      step->positions[row] = position;
      step->cache_locations[row] =
          request->pages[position / step->page_tokens] * step->page_tokens + position % step->page_tokens;
      step->token_ids[row] = token_of(op, entry, i, position);
      step->following[row] = following ? *following : 0;
      if (drafts >= 0)
        add_sample(step, entry->first_sample + drafts * op->sample_stride, entry->slot, row, drafts);
    }
    step->first_token_ids[s] = entry->rows ? step->token_ids[entry->first_row] : 0;
    step->last_kept[s] = max(0, entry->first_row + entry->rows - 1);
  }
  for (int64_t s = 0; s < op->count; s++) {
    const Request *request = request_in(step, op->entries[s].slot);
    memcpy(step->page_table + s * step->pages, request->pages, pages * sizeof(int32_t));
  }
  return OK;
}

static void penalise(float *logits, const Request *request, const int32_t *counts, int64_t vocabulary) {
  for (int64_t i = 0; i < vocabulary; i++) {
    if (!(counts[i] & ~STOPS)) continue;
    const float emitted = counts[i] & ~(STOPS | IN_PROMPT);
    logits[i] *= logits[i] > 0 ? request->inverse_repetition : request->repetition;
    logits[i] -= (request->presence + request->frequency * emitted) * (emitted > 0);
  }
}

static void forbid_unless(float *logits, const uint32_t *mask, int64_t vocabulary) {
  for (int64_t i = 0; i < vocabulary; i++) logits[i] = mask[i / 32] >> i % 32 & 1 ? logits[i] : -INFINITY;
}

Status adjust_logits(const AdjustLogits *op) {
  const Step *step = op->step;
  const int64_t vocabulary = step->vocabulary;
  if (!is_within(op->first, op->rows, step->most_samples)) return BAD_INDEX;
  for (int64_t at = op->first; at < op->first + op->rows; at++) {
    const int64_t slot = step->sample_slots[at], mask = step->sample_masks[at];
    if (!is_within(slot, 1, step->slots) || mask >= op->mask_count) return BAD_INDEX;
    const Request *request = request_in(step, slot);
    float *logits = op->logits.data + (at - op->first) * op->logits.stride;
    int32_t *counts = counts_of(step, slot);
    if (request->adjusts & BIASED)
      for (int64_t i = 0; i < vocabulary; i++) logits[i] += float_from_bits(counts[vocabulary + i]);
    if (request->adjusts & PENALISED) {
      const int64_t drafts = step->sample_drafts[at], first = step->sample_rows[at] + 1 - drafts;
      const int32_t *drafted = step->token_ids + first;
      if (!is_within(first, drafts, step->most_rows) || !all_below(drafted, drafts, vocabulary))
        return BAD_INDEX;
      for (int64_t i = 0; i < drafts; i++) counts[drafted[i]]++;
      penalise(logits, request, counts, vocabulary);
      for (int64_t i = 0; i < drafts; i++) counts[drafted[i]]--;
    }
    if (step->position[at] < request->min_length)
      for (int64_t i = 0; i < vocabulary; i++) logits[i] = counts[i] & STOPS ? -INFINITY : logits[i];
    if (mask >= 0) forbid_unless(logits, op->masks + mask * op->mask_stride, vocabulary);
  }
  return OK;
}

Status advance(const Advance *op) {
  const Step *step = op->step;
  if (op->count > step->most_sequences) return BAD_INDEX;
  for (int64_t s = 0; s < op->count; s++) {
    const Entry *entry = op->entries + s;
    op->kept[s] = 0;
    if (!entry->samples) continue;
    if (!fits(step, entry, 1) || !is_within(entry->first_sample, entry->samples, op->samples))
      return BAD_INDEX;
    const int64_t row = entry->first_row + entry->rows - entry->samples;
    int32_t *drawn = step->following + row, kept = 0;
    for (int64_t i = 0; i < entry->samples; i++)
      drawn[i] = op->sampled[(entry->first_sample + i) * op->stride];
    while (kept < entry->samples && step->sample_masks[entry->first_sample + kept] != VOID)
      if (++kept < entry->samples && step->token_ids[row + kept] != drawn[kept - 1]) break;
    Request *request = request_in(step, entry->slot);
    op->kept[s] = kept;
    step->last_kept[s] = row + max(kept, 1) - 1;
    request->length = step->positions[row] + 1 + kept;
    request->token = kept ? drawn[kept - 1] : step->token_ids[row];
    if (request->adjusts & PENALISED) {
      if (!all_below(drawn, kept, step->vocabulary)) return BAD_INDEX;
      for (int64_t i = 0; i < kept; i++) counts_of(step, entry->slot)[drawn[i]]++;
    }
    if (!kept) step->request_slots[s] = step->slots - 1;
  }
  return OK;
}
