/* Where attention finds its queries, keys and values. */
#pragma once
#include "vectors.h"

#define BLOCK_TOKENS 16

typedef struct {
    int64_t heads, kv_heads, size;
    double scale;
    int64_t shared; /* the keys and values are another layer's */
} head_shape;

/* Slots of [key heads, then value heads][size], in float32 or, if `narrow`, in bfloat16. */
typedef struct {
    char *slots;
    int64_t stride;        /* numbers from one slot to the next */
    int64_t narrow;
    const int64_t *blocks; /* the blocks that hold the positions, or NULL if slot and position are one */
} context;

/* A row of projections is [query heads, then key heads, then value heads][size], or only its queries. */
INLINE int64_t qkv_width(head_shape h) { return (h.heads + (h.shared ? 0 : 2 * h.kv_heads)) * h.size; }

/* Scores are kept in powers of two. */
INLINE float score_scale(head_shape h) { return LOG2_E * h.scale; }

INLINE char *slot_at(context c, int64_t position)
{
    if (c.blocks)
        position = c.blocks[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS;
    return c.slots + position * c.stride * (c.narrow ? 2 : 4);
}

INLINE floats load_from(const char *slot, int narrow, int64_t index, int64_t count)
{
    if (!narrow)
        return load((const float *)slot + index, count);
    halves h = {0};
    if (count >= LANES)
        h = *(const halves *)(slot + 2 * index);
    else
        memcpy(&h, slot + 2 * index, 2 * most(count, 0));
#if defined INTRINSIC && LANES == 16
    return low_half((words)_mm512_cvtepu16_epi32((__m256i)h));
#elif defined INTRINSIC
    return low_half((words)_mm256_cvtepu16_epi32((__m128i)h));
#else
    return low_half(__builtin_convertvector(h, words));
#endif
}

static void store_in(char *slot, int narrow, const float *from, int64_t count)
{
    if (!narrow)
        memcpy(slot, from, 4 * count);
    else
        for (int64_t i = 0; i < count; i += LANES) {
            halves h = __builtin_convertvector(rounded(load(from + i, count - i)) >> 16, halves);
            memcpy(slot + 2 * i, &h, 2 * least(count - i, LANES));
        }
}
