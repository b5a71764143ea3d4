/* A tower's attention with both products in bytes. Every query sees every key, and a head is whole chunks.
 *
 * The layout is that of attend_many.h. Queries and keys are rotated alike, which leaves their scores as they
 * are. A span's weights are bytes of that span's own highest, so a far higher score elsewhere rounds none away.
 */
#pragma once
#include "attend_many.h"

#define BYTE_SPAN (4 * STEPS) /* one chunk */
#define BYTE_HEIGHT (LANES / 2)
#define BYTE_TILE_WORDS chunk_words(BYTES, BYTE_HEIGHT)

/* The keys' tiles, and as many words of values' tiles. */
INLINE int64_t byte_span_words(int64_t size) { return 2 * size / BYTE_HEIGHT * BYTE_TILE_WORDS; }

/* Write LANES dimensions of a span's values as rows of tiles. Weights have no sign, so these have no offset. */
INLINE void pack_byte_values(const floats *values, int64_t stride, word *tiles)
{
    floats top = {0}, poison = {0};
    for (int k = 0; k < BYTE_SPAN; k++)
        top = larger(top, magnitude(values[k * stride])), poison += values[k * stride] * 0;
    floats scale = top / BYTE_RANGE + poison, inverse = choose(scale > 1e-30f, 1 / scale, splat(0));
    words steps[STEPS] = {0};
    UNROLLED for (int part = 0; part < 4; part++)
        for (int s = 0; s < STEPS; s++)
            steps[s] |= ((words)(values[(part * STEPS + s) * stride] * inverse + ROUNDER) & 255) << 8 * part;
    for (int l = 0; l < LANES; l++) {
        word *tile = tiles + l / BYTE_HEIGHT * BYTE_TILE_WORDS;
        UNROLLED for (int s = 0; s < STEPS; s++)
            tile[l % BYTE_HEIGHT * STEPS + s] = steps[s][l];
        ((group *)(tile + BYTE_HEIGHT * STEPS))[l % BYTE_HEIGHT] = (group){scale[l], 0};
    }
}

/* What all keys have in common moves no weight, so the first span's mean is taken from them before rounding.
 * Each job computes that mean itself, so the spans need not wait for one another. */
static void pack_byte_span(const void *job, int64_t index, int thread)
{
    const attention *a = job;
    const sequence *s = a->sequence;
    int64_t size = s->shape.size, head = index % s->shape.kv_heads, span = index / s->shape.kv_heads;
    int64_t first = span * BYTE_SPAN, averaged = least(BYTE_SPAN, s->end), vectors = size / LANES;
    int64_t count = least(BYTE_SPAN, s->end - first);
    word *to = a->packed + (head * a->spans + span) * a->each;
    floats mean[vectors], key[vectors], values[BYTE_SPAN][vectors];
    memset(mean, 0, sizeof mean);
    if (count < BYTE_SPAN) {
        memset(values, 0, sizeof values);
        memset(to, 0, 2 * a->each);
    }
    for (int64_t k = 0; k < averaged; k++)
        for (int64_t v = 0; v < vectors; v++)
            mean[v] += ((const floats *)slot_at(s->memory, k))[head * vectors + v] * (1.0f / averaged);
    for (int64_t k = 0, apart = s->shape.kv_heads * vectors; k < count; k++) {
        const floats *given = (const floats *)slot_at(s->memory, first + k) + head * vectors;
        const floats *later = (const floats *)slot_at(s->memory, first + k + 6) + head * vectors;
        prefetch(later, sizeof key);
        prefetch(later + apart, sizeof key);
        for (int64_t v = 0; v < vectors; v++)
            key[v] = given[v] - mean[v], values[k][v] = given[apart + v];
        word *tile = to + k / BYTE_HEIGHT * chunks_for(BYTES, size) * BYTE_TILE_WORDS;
        pack_bytes((const float *)key, size, tile, BYTE_HEIGHT, k % BYTE_HEIGHT, 1);
    }
    for (int64_t v = 0; v < vectors; v++)
        pack_byte_values(values[0] + v, vectors, to + a->each / 2 + v * LANES / BYTE_HEIGHT * BYTE_TILE_WORDS);
}

/* Write a query as column `lane` of a panel, and give its scale. */
INLINE float pack_query(const float *from, int64_t size, word panel[][PANEL], int lane)
{
    floats values[size / LANES], top = {0};
    memcpy(values, from, sizeof values);
    for (int64_t v = 0; v < size / LANES; v += 4 * STEPS / LANES)
        rotate_chunk(values + v);
    for (int64_t v = 0; v < size / LANES; v++)
        top = larger(top, magnitude(values[v]));
    float scale = largest_of(top) / 127, inverse = scale > 1e-30f ? 1 / scale : 0;
    for (int64_t step = 0; step < size / 4; step += LANES) {
        const floats *chunk = values + (step / STEPS * 4 * STEPS + step % STEPS) / LANES;
        words bytes = {0};
        UNROLLED for (int part = 0; part < 4; part++)
            bytes |= ((words)(chunk[part * STEPS / LANES] * inverse + (ROUNDER + 128)) & 255) << 8 * part;
        UNROLLED for (int l = 0; l < LANES; l++)
            panel[step + l][lane] = bytes[l];
    }
    return inverse ? scale / 8 : 1e-30f; /* a masked score must stay -inf */
}

/* Turn a span's scores into bytes. Returns the highest score, which has 255, and gives their sum. */
INLINE floats weigh_in_bytes(floats scores[][2], int half, floats scale, words weights[][2], floats *sum)
{
    floats highest = highest_score(scores, half, BYTE_SPAN, scores[0][half]);
    ints total = {0};
    for (int step = 0; step < STEPS; step++) {
        words bytes = {0};
        UNROLLED for (int part = 0; part < 4; part++) {
            floats weight = rough_power_of_two((scores[part * STEPS + step][half] - highest) * scale);
            words byte = (words)(weight * 255 + 0x1p23f); /* the sum's other bits lie in its top byte */
            bytes |= byte << 8 * part & (part ? ~0u : 255);
        }
        weights[step][half] = bytes, total = add_bytes(total, bytes, 0x01010101 + (words){0});
    }
    *sum = __builtin_convertvector(total, floats);
    return highest * scale;
}

/* A tile by one chunk of a panel, with the tile's scales. */
INLINE void multiply_byte_tile(const word *x, const words *panel, floats sums[][2])
{
    const group *groups = (const group *)(x + BYTE_HEIGHT * STEPS);
    multiply_chunk(BYTE_HEIGHT, x, groups, panel, &(lookahead){0}, sums);
    UNROLLED for (int r = 0; r < BYTE_HEIGHT; r++)
        sums[r][0] *= groups[r].scale, sums[r][1] *= groups[r].scale;
}

static __attribute__((noinline)) void score_byte_keys(
    const word *keys, const words *queries, int adds, floats scores[][2])
{
    floats sums[BYTE_HEIGHT][2];
    multiply_byte_tile(keys, queries, sums);
    UNROLLED for (int r = 0; adds && r < BYTE_HEIGHT; r++)
        sums[r][0] += scores[r][0], sums[r][1] += scores[r][1];
    UNROLLED for (int r = 0; r < BYTE_HEIGHT; r++)
        scores[r][0] = sums[r][0], scores[r][1] = sums[r][1];
}

static __attribute__((noinline)) void add_byte_values(
    const word *values, const words *weights, const floats shrink[2], const floats gain[2], floats out[][2])
{
    floats sums[BYTE_HEIGHT][2];
    multiply_byte_tile(values, weights, sums);
    UNROLLED for (int half = 0; half < 2; half++) {
        floats before = shrink[half], now = gain[half];
        UNROLLED for (int r = 0; r < BYTE_HEIGHT; r++)
            out[r][half] = out[r][half] * before + sums[r][half] * now;
    }
}

static void attend_byte_panel(const void *job, int64_t index, int thread)
{
    const attention *a = job;
    const sequence *s = a->sequence;
    head_shape h = s->shape;
    int64_t head = index / a->panels, first = index % a->panels * PANEL, sharing = h.heads / h.kv_heads;
    int64_t lanes = least(PANEL, s->count * sharing - first), chunks = chunks_for(BYTES, h.size);
    word queries[chunks * STEPS][PANEL] __attribute__((aligned(64)));
    float *to[PANEL], scales[PANEL];
    for (int lane = 0; lane < PANEL; lane++) {
        int64_t query = first + least(lane, lanes - 1), token = query / sharing;
        int64_t column = (head * sharing + query % sharing) * h.size;
        to[lane] = s->out + token * h.heads * h.size + column;
        scales[lane] = score_scale(h) * pack_query(s->qkv + token * qkv_width(h) + column, h.size, queries, lane);
    }

    floats out[h.size][2] __attribute__((aligned(64))), scores[BYTE_SPAN][2] __attribute__((aligned(64)));
    words weights[STEPS][2] __attribute__((aligned(64)));
    floats top[2] = {splat(-1e30f), splat(-1e30f)}, total[2] = {0}, shrink[2], gain[2];
    memset(out, 0, sizeof out);
    const word *packed = a->packed + head * a->spans * a->each;
    for (int64_t left = s->end; left > 0; left -= BYTE_SPAN) {
        for (int k = 0; k < BYTE_SPAN; k += BYTE_HEIGHT)
            for (int64_t i = 0; i < chunks; i++, packed += BYTE_TILE_WORDS)
                score_byte_keys(packed, (const words *)queries[i * STEPS], i, scores + k);
        for (int64_t k = left; k < BYTE_SPAN; k++)
            scores[k][0] = scores[k][1] = splat(-__builtin_inff());
        for (int half = 0; half < 2; half++) {
            floats sum, own = weigh_in_bytes(scores, half, ((const floats *)scales)[half], weights, &sum);
            floats highest = larger(top[half], own);
            shrink[half] = power_of_two(top[half] - highest), gain[half] = power_of_two(own - highest);
            top[half] = highest, total[half] = total[half] * shrink[half] + sum * gain[half];
        }
        for (int64_t i = 0; i < h.size; i += BYTE_HEIGHT, packed += BYTE_TILE_WORDS)
            add_byte_values(packed, (const words *)weights, shrink, gain, out + i);
    }
    write_panel(h.size, out, total, to, lanes);
}
