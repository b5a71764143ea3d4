/* Attention for one query token, read straight from the paged cache.
 *
 * Its context is cut into parts for the threads. A part gives, for each head, its weighted values, its
 * highest score and its sum of weights, and those are enough to join the parts.
 */
#pragma once
#include "context.h"

INLINE int64_t head_floats(head_shape h) { return (pieces(h.size, LANES) + 1) * LANES; }
INLINE int64_t part_floats(head_shape h) { return h.heads * head_floats(h); }

/* Up to LANES positions of one block, for one head. `state` ends with the highest score and the sum. */
INLINE void attend_slots(
    int narrow, int64_t size, const float *query, float scale, const char *keys, const char *values,
    int64_t slot_bytes, int count, float *state)
{
    float scores[LANES], *tail = state + pieces(size, LANES) * LANES;
    *(floats *)scores = splat(-__builtin_inff());
    for (int k = 0; k < count; k++) {
        floats sum = {0};
#pragma GCC unroll 8
        for (int64_t i = 0; i < size; i += LANES)
            sum += load(query + i, size - i) * load_from(keys + k * slot_bytes, narrow, i, size - i);
        scores[k] = sum_of(sum) * scale;
    }
    float highest = largest_of(larger(splat(tail[0]), *(floats *)scores));
    floats shrink = power_of_two(splat(tail[0] - highest));
    *(floats *)scores = power_of_two(*(floats *)scores - highest);
    tail[0] = highest, tail[1] = tail[1] * shrink[0] + sum_of(*(floats *)scores);
    for (int64_t i = 0; i < size; i += LANES) {
        floats sum = *(floats *)(state + i) * shrink;
#pragma GCC unroll 4
        for (int k = 0; k < count; k++)
            sum += scores[k] * load_from(values + k * slot_bytes, narrow, i, size - i);
        *(floats *)(state + i) = sum;
    }
}

INLINE void attend_range(
    int narrow, int64_t size, head_shape h, context c, const float *query, int64_t first, int64_t end,
    float *part)
{
    int64_t head_bytes = size * (narrow ? 2 : 4), slot_bytes = c.stride * (narrow ? 2 : 4);
    int64_t ahead = 64 * pieces(LANES * slot_bytes, 64 * h.heads); /* each head fetches a share */
    for (int64_t start = first, stop; start < end; start = stop) {
        stop = least((start / LANES + 1) * LANES, end);
        const char *slots = slot_at(c, start), *next = stop < end ? slot_at(c, stop) : NULL;
        for (int64_t head = 0; head < h.heads; head++) {
            if (next)
                prefetch(next + head * ahead, ahead);
            const char *keys = slots + head / (h.heads / h.kv_heads) * head_bytes;
            attend_slots(narrow, size, query + head * size, score_scale(h), keys,
                         keys + h.kv_heads * head_bytes, slot_bytes, stop - start, part + head * head_floats(h));
        }
    }
}

/* Part `index` of `parts`, in a context of the positions from `oldest` up to `length`. */
static void attend_part(
    head_shape h, context c, const float *query, int64_t oldest, int64_t length, int index, int parts,
    float *part)
{
    int64_t skipped = oldest / LANES, groups = pieces(length, LANES) - skipped;
    int64_t first = most((skipped + groups * index / parts) * LANES, oldest);
    int64_t end = least((skipped + groups * (index + 1) / parts) * LANES, length);
    memset(part, 0, 4 * part_floats(h));
    for (int64_t head = 1; head <= h.heads; head++)
        part[head * head_floats(h) - LANES] = -__builtin_inff();
    /* The commonest size is given as a constant, which unrolls its loops. */
    if (c.narrow && h.size == 64)
        attend_range(1, 64, h, c, query, first, end, part);
    else if (h.size == 64)
        attend_range(0, 64, h, c, query, first, end, part);
    else
        attend_range(c.narrow, h.size, h, c, query, first, end, part);
}

static void join_parts(head_shape h, const float *part, int parts, float *out)
{
    for (int64_t head = 0; head < h.heads; head++, part += head_floats(h), out += h.size) {
        const float *tail = part + head_floats(h) - LANES;
        float highest = tail[0], total = 0, weights[parts];
        for (int p = 1; p < parts; p++)
            highest = highest > tail[p * part_floats(h)] ? highest : tail[p * part_floats(h)];
        for (int p = 0; p < parts; p++) {
            weights[p] = power_of_two(splat(tail[p * part_floats(h)] - highest))[0];
            total += weights[p] * tail[p * part_floats(h) + 1];
        }
        for (int64_t i = 0; i < h.size; i += LANES) {
            floats sum = {0};
            for (int p = 0; p < parts; p++)
                sum += weights[p] * *(const floats *)(part + p * part_floats(h) + i);
            store(out + i, sum / total, h.size - i);
        }
    }
}
