/* Attention for many queries of one sequence, a span of keys at a time, without the matrix of scores.
 *
 * The queries stand in the lanes, as the columns of a panel, so a softmax needs no sum across lanes.
 * Keys are the rows of the first product, and the values' dimensions those of the second.
 */
#pragma once
#include "context.h"
#include "team.h"

#define HEIGHT (LANES == 16 ? 8 : 6) /* rows in a tile of keys or values */
#define SPAN (LANES == 16 ? 64 : 96) /* a multiple of HEIGHT and of 2 * STEPS */

typedef struct {
    head_shape shape;
    context memory;
    const float *qkv; /* [count][qkv_width] */
    float *out;       /* [count][heads * size] */
    int64_t count, first, end; /* the keys are at positions `first` up to `end`; the last `count` have queries */
    int causal;
    int64_t window;      /* a query sees no key that lies so many positions before it */
    const int64_t *ends; /* if not NULL, the position after the last that each causal query sees */
} sequence;

INLINE int64_t key_words(int format, int64_t size) { return SPAN * chunks_for(format, size) * STEPS; }
INLINE int64_t value_tile_words(int format) { return HEIGHT * chunks_for(format, SPAN) * STEPS; }
INLINE int64_t span_words(int format, int64_t size)
{
    return key_words(format, size) + pieces(size, HEIGHT) * value_tile_words(format);
}

/* The scratch that `attend_many` needs, in either format. */
INLINE int64_t many_floats(head_shape h, int64_t length)
{
    return h.kv_heads * pieces(length, SPAN) * span_words(FLOATS, h.size);
}

/* Positions past the end become zeros: their slots may hold anything, and no mask removes a NaN.
 * The values' tiles lie by steps, which spares turning them.
 */
INLINE void pack_span(int format, const sequence *s, int64_t head, int64_t first, word *to)
{
    int64_t size = s->shape.size, key_width = s->shape.kv_heads * size, count = least(SPAN, s->end - first);
    int64_t tiles = pieces(size, HEIGHT), vectors = pieces(tiles * HEIGHT, LANES);
    int64_t key_tile_words = key_words(format, size) / (SPAN / HEIGHT);
    floats key[vectors], values[SPAN][vectors];
    if (count < SPAN) {
        memset(values, 0, sizeof values);
        memset(to, 0, 4 * key_words(format, size));
    }
    for (int64_t k = 0, bytes = size * (s->memory.narrow ? 2 : 4); k < count; k++) {
        const char *slot = slot_at(s->memory, first + k);
        const char *later = slot_at(s->memory, least(first + k + 6, s->end - 1)) + head * bytes;
        prefetch(later, bytes);
        prefetch(later + s->shape.kv_heads * bytes, bytes);
        for (int64_t v = 0, at = head * size; v < vectors; v++, at += LANES) {
            key[v] = load_from(slot, s->memory.narrow, at, size - v * LANES);
            values[k][v] = load_from(slot, s->memory.narrow, at + key_width, size - v * LANES);
        }
        pack_row(format, (const float *)key, size, to + k / HEIGHT * key_tile_words, HEIGHT, k % HEIGHT);
    }
    to += key_words(format, size);
    for (int64_t step = 0; step < SPAN / inputs_in_word(format); step++, to += HEIGHT) {
        for (int64_t v = 0, k = first_in_pair(step); format == PAIRS && v < vectors; v++)
            values[step][v] = (floats)paired(values[k][v], values[k + STEPS][v]);
        for (int64_t tile = 0; tile < tiles; tile++)
            memcpy(to + tile * value_tile_words(format), (const word *)values[step] + tile * HEIGHT, 4 * HEIGHT);
    }
}

/* The highest of `start` and of one half's scores. `keys` is a multiple of four. */
INLINE floats highest_score(floats scores[][2], int half, int64_t keys, floats start)
{
    floats tops[4] = {start, start, start, start};
    for (int64_t k = 0; k < keys; k += 4)
        UNROLLED for (int i = 0; i < 4; i++)
            tops[i] = larger(tops[i], scores[k + i][half]);
    return larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
}

/* Turn a span's scores into a panel of weights, in place, and give the factor by which earlier sums shrink. */
INLINE floats weigh(int format, floats scores[][2], int half, int64_t keys, floats *top, floats *total)
{
    floats highest = highest_score(scores, half, keys, *top), shrink = power_of_two(*top - highest), sum = {0};
#pragma GCC unroll 4
    for (int64_t step = 0; step < keys / inputs_in_word(format); step++)
        if (format == PAIRS) {
            int64_t k = first_in_pair(step);
            floats low = rough_power_of_two(scores[k][half] - highest);
            floats high = rough_power_of_two(scores[k + STEPS][half] - highest);
            scores[step][half] = (floats)paired(low, high), sum += low + high;
        } else
            sum += scores[step][half] = power_of_two(scores[step][half] - highest);
    *top = highest, *total = *total * shrink + sum;
    return shrink;
}

/* The products are out of line: inlined, they share the registers with the softmax's constants, and gcc spills. */
static __attribute__((noinline)) void score_keys(
    int format, const word *keys, const words *queries, int64_t chunks, floats scores[][2])
{
    if (format == PAIRS)
        multiply_tile(PAIRS, HEIGHT, HEIGHT, BY_ROWS, keys, queries, chunks, (lookahead){0}, scores);
    else
        multiply_tile(FLOATS, HEIGHT, HEIGHT, BY_ROWS, keys, queries, chunks, (lookahead){0}, scores);
}

static __attribute__((noinline)) void add_values(
    int format, const word *values, const words *weights, int64_t chunks, const floats shrink[2], floats out[][2])
{
    floats sums[HEIGHT][2];
    if (format == PAIRS)
        multiply_tile(PAIRS, HEIGHT, HEIGHT, BY_STEPS, values, weights, chunks, (lookahead){0}, sums);
    else
        multiply_tile(FLOATS, HEIGHT, HEIGHT, BY_STEPS, values, weights, chunks, (lookahead){0}, sums);
    floats low = shrink[0], high = shrink[1];
    UNROLLED for (int r = 0; r < HEIGHT; r++)
        out[r][0] = out[r][0] * low + sums[r][0], out[r][1] = out[r][1] * high + sums[r][1];
}

/* Divide a panel's sums by its weights' totals, and give each of its queries its own. */
INLINE void write_panel(int64_t size, floats out[][2], const floats total[2], float *const to[], int64_t lanes)
{
    floats inverse[2] = {1 / total[0], 1 / total[1]};
    for (int64_t i = 0; i < size; i++)
        out[i][0] *= inverse[0], out[i][1] *= inverse[1];
    for (int lane = 0; lane < lanes; lane++)
#pragma GCC unroll 8
        for (int64_t i = 0; i < size; i++)
            to[lane][i] = ((const float *)out)[i * PANEL + lane];
}

/* One panel of queries. Those of a token that share the key head `head` are neighbours. */
INLINE void attend_panel(int format, const sequence *s, int64_t head, int64_t first, const word *packed)
{
    head_shape h = s->shape;
    int64_t sharing = h.heads / h.kv_heads, lanes = least(PANEL, s->count * sharing - first);
    int64_t chunks = chunks_for(format, h.size), value_tiles = pieces(h.size, HEIGHT);
    word queries[chunks * STEPS][PANEL] __attribute__((aligned(64))), query[chunks * STEPS];
    int32_t passed[PANEL], seen[PANEL]; /* each query sees the keys from `passed` up to `seen` */
    const float *from[PANEL];
    float *to[PANEL], scale = score_scale(h);
    for (int lane = 0; lane < PANEL; lane++) {
        int64_t index = first + least(lane, lanes - 1), token = index / sharing;
        int64_t column = (head * sharing + index % sharing) * h.size;
        from[lane] = s->qkv + token * qkv_width(h) + column;
        to[lane] = s->out + token * h.heads * h.size + column;
        int64_t next = s->end - s->count + token + 1;
        passed[lane] = most(next - s->window - s->first, 0);
        seen[lane] = (!s->causal ? s->end : s->ends ? s->ends[token] : next) - s->first;
        prefetch(from[lane], 4 * h.size);
    }
    for (int lane = 0; lane < PANEL; lane++) {
        float scaled[h.size + LANES];
        prefetch(to[lane], 4 * h.size);
        for (int64_t i = 0; i < h.size; i += LANES)
            *(floats *)(scaled + i) = load(from[lane] + i, h.size - i) * scale;
        pack_row(format, scaled, h.size, query, 1, 0);
#pragma GCC unroll 8
        for (int64_t step = 0; step < chunks * STEPS; step++)
            queries[step][lane] = query[step];
    }

    floats out[value_tiles * HEIGHT][2] __attribute__((aligned(64)));
    floats scores[SPAN][2] __attribute__((aligned(64)));
    /* The start is finite, since a query may see no key of a span, and -inf less -inf is NaN. */
    floats top[2] = {splat(-1e30f), splat(-1e30f)}, total[2] = {0}, shrink[2];
    memset(out, 0, sizeof out);
    packed += passed[0] / SPAN * span_words(format, h.size);
    for (int64_t start = passed[0] / SPAN * SPAN; start < seen[PANEL - 1];
         start += SPAN, packed += span_words(format, h.size)) {
        int64_t key_chunks = chunks_for(format, least(SPAN, seen[PANEL - 1] - start));
        int64_t keys = key_chunks * STEPS * inputs_in_word(format);
        for (int64_t k = 0; k < keys; k += HEIGHT)
            score_keys(format, packed + k * chunks * STEPS, (const words *)queries, chunks, scores + k);
        for (int half = 0; half < 2; half++) {
            for (int64_t k = start < passed[PANEL - 1] ? 0 : most(seen[0] - start, 0); k < keys; k++) {
                int32_t key = start + k;
                ints visible = (((const ints *)passed)[half] <= key) & (((const ints *)seen)[half] > key);
                scores[k][half] = choose(visible, scores[k][half], splat(-__builtin_inff()));
            }
            shrink[half] = weigh(format, scores, half, keys, top + half, total + half);
        }
        for (int64_t tile = 0; tile < value_tiles; tile++) {
            const word *values = packed + key_words(format, h.size) + tile * value_tile_words(format);
            add_values(format, values, (const words *)scores, key_chunks, shrink, out + tile * HEIGHT);
        }
    }

    write_panel(h.size, out, total, to, lanes);
}

typedef struct {
    int format;
    const sequence *sequence;
    word *packed;
    int64_t spans, panels, each; /* for a key head; and the words of a span */
} attention;

static void pack_one_span(const void *job, int64_t index, int thread)
{
    const attention *a = job;
    int64_t head = index % a->sequence->shape.kv_heads, span = index / a->sequence->shape.kv_heads;
    word *to = a->packed + (head * a->spans + span) * a->each;
    if (a->format == PAIRS)
        pack_span(PAIRS, a->sequence, head, a->sequence->first + span * SPAN, to);
    else
        pack_span(FLOATS, a->sequence, head, a->sequence->first + span * SPAN, to);
}

static void attend_one_panel(const void *job, int64_t index, int thread)
{
    const attention *a = job;
    int64_t head = index / a->panels, panel = a->panels - 1 - index % a->panels; /* the longest first */
    const word *packed = a->packed + head * a->spans * a->each;
    if (a->format == PAIRS)
        attend_panel(PAIRS, a->sequence, head, panel * PANEL, packed);
    else
        attend_panel(FLOATS, a->sequence, head, panel * PANEL, packed);
}

/* `format` is FLOATS or PAIRS. */
static void attend_many(int threads, int format, const sequence *s, float *scratch)
{
    head_shape h = s->shape;
    int64_t spans = pieces(s->end - s->first, SPAN), panels = pieces(s->count * (h.heads / h.kv_heads), PANEL);
    attention a = {format, s, (word *)scratch, spans, panels, span_words(format, h.size)};
    share(threads, pack_one_span, &a, h.kv_heads * spans);
    share(threads, attend_one_panel, &a, h.kv_heads * panels);
}
