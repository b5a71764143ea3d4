/* The mixers that keep a state for each request: a causal convolution, and the gated delta rule.
 *
 * Both take a chunk's tokens one after another, so no result depends on where a prompt was cut.
 */
#pragma once
#include <math.h>

#include "pool.h"
#include "vectors.h"

#define STRIP 256 /* the channels that one task convolves */

/* Consecutive rows of one request. The state after them goes to slot `target`. The state before them is in
 * slot `source`, or is zeros if that is negative.
 */
typedef struct { int64_t row, count, source, target; } segment;

typedef struct {
    const segment *segments;
    const int64_t *firsts; /* each chunk's first segment, and then the number of segments */
    int64_t chunk_count;
    float *slots;
    int64_t stride; /* floats from one slot to the next */
} step_states;

typedef struct {
    int64_t offset; /* of its state in a slot: the last inputs, as [taps - 1][channels] */
    int64_t channels, taps, silu;
    const float *weight, *bias; /* [taps][channels], and [channels] */
} convolution;

/* A row holds queries and keys [key_heads][key_size], values [heads][size], and then two gates [heads]. */
typedef struct {
    int64_t offset; /* of its state in a slot: [heads][key_size][size] */
    int64_t key_heads, key_size, heads, size;
    const float *rates, *bias; /* [heads]: a state decays by exp(rate * softplus(gate + bias)) */
} delta_rule;

typedef struct {
    const void *mixer;
    const step_states *states;
    float *x, *out;
    int64_t width; /* of a row of x */
} mixing;

INLINE float *slot_of(const step_states *s, int64_t slot) { return s->slots + slot * s->stride; }

static void convolve_strip(const void *job, int64_t index, int thread)
{
    const mixing *m = job;
    const convolution c = *(const convolution *)m->mixer;
    const step_states *s = m->states;
    int64_t strips = pieces(c.channels, STRIP), first = index % strips * STRIP;
    int64_t channels = least(STRIP, c.channels - first), kept = c.taps - 1;
    const segment *g = s->segments + s->firsts[index / strips], *end = s->segments + s->firsts[index / strips + 1];
    float past[c.taps][STRIP];
    memset(past, 0, sizeof past);
    for (int64_t t = 0; g->source >= 0 && t < kept; t++)
        memcpy(past[t], slot_of(s, g->source) + c.offset + t * c.channels + first, 4 * channels);
    for (; g < end; g++) {
        for (int64_t row = g->row; row < g->row + g->count; row++) {
            float *x = m->x + row * m->width + first;
            prefetch(x + m->width, 4 * channels);
            for (int64_t i = 0, left = channels; left > 0; i += LANES, left -= LANES) {
                floats later = load(x + i, left), sum = load(c.bias + first + i, left);
                for (int64_t t = kept; t >= 0; t--) {
                    sum += later * load(c.weight + t * c.channels + first + i, left);
                    if (t) {
                        floats earlier = *(floats *)(past[t - 1] + i);
                        *(floats *)(past[t - 1] + i) = later, later = earlier;
                    }
                }
                store(x + i, c.silu ? times_sigmoid(sum, sum) : sum, left);
            }
        }
        for (int64_t t = 0; t < kept; t++)
            memcpy(slot_of(s, g->target) + c.offset + t * c.channels + first, past[t], 4 * channels);
    }
}

/* Convolve the first channels of each row, in place. */
static void convolve(int threads, const convolution *c, const step_states *s, float *x, int64_t width)
{
    share(threads, convolve_strip, &(mixing){c, s, x, NULL, width}, s->chunk_count * pieces(c->channels, STRIP));
}

INLINE floats change_for(floats value, floats known, float decay, float strength)
{
    return fused(splat(-decay), known, value) * strength;
}

/* Two vectors of a head's columns, from `column` on. They are independent of the others, and stay in the
 * first-level cache for the whole chunk. One pass over them applies a token, and reads for the next.
 */
INLINE void follow_columns(const mixing *m, const segment *g, const segment *end, int64_t head, int64_t column)
{
    const delta_rule d = *(const delta_rule *)m->mixer;
    int64_t keys = d.key_heads * d.key_size, left = d.size - column, last = end[-1].row + end[-1].count - 1;
    int64_t query_at = head / (d.heads / d.key_heads) * d.key_size, value_at = 2 * keys + head * d.size + column;
    int64_t gate_at = 2 * keys + d.heads * d.size + head, state_at = d.offset + head * d.key_size * d.size + column;
    floats state[d.key_size][2] __attribute__((aligned(64))), known[2] = {0};
    const float *key = m->x + g->row * m->width + keys + query_at;
    for (int64_t i = 0; i < d.key_size; i++)
        UNROLLED for (int h = 0; h < 2; h++) {
            int64_t at = state_at + i * d.size + h * LANES;
            state[i][h] = g->source < 0 ? splat(0) : load(slot_of(m->states, g->source) + at, left - h * LANES);
            known[h] = fused(splat(key[i]), state[i][h], known[h]);
        }
    for (; g < end; g++) {
        for (int64_t row = g->row; row < g->row + g->count; row++) {
            const float *x = m->x + row * m->width, *query = x + query_at;
            const float *next = row < last ? key + m->width : key;
            float strength = x[gate_at], decay = x[gate_at + d.heads];
            floats change[2], out[2] = {0};
            UNROLLED for (int h = 0; h < 2; h++) {
                change[h] = change_for(load(x + value_at + h * LANES, left - h * LANES), known[h], decay, strength);
                known[h] = splat(0);
            }
#pragma GCC unroll 4
            for (int64_t i = 0; i < d.key_size; i++)
                UNROLLED for (int h = 0; h < 2; h++) {
                    floats now = state[i][h] = fused(splat(key[i]), change[h], decay * state[i][h]);
                    out[h] = fused(splat(query[i]), now, out[h]), known[h] = fused(splat(next[i]), now, known[h]);
                }
            UNROLLED for (int h = 0; h < 2; h++)
                store(m->out + (row * d.heads + head) * d.size + column + h * LANES, out[h], left - h * LANES);
            key = next;
        }
        for (int64_t i = 0; i < d.key_size; i++)
            UNROLLED for (int h = 0; h < 2; h++)
                store(slot_of(m->states, g->target) + state_at + i * d.size + h * LANES, state[i][h], left - h * LANES);
    }
}

/* The same sums for a chunk of one token. That waits for memory, so it goes through the state in order. */
INLINE void follow_one_token(const mixing *m, const segment *g, int64_t head)
{
    const delta_rule d = *(const delta_rule *)m->mixer;
    int64_t keys = d.key_heads * d.key_size, vectors = d.size / LANES, at = d.offset + head * d.key_size * d.size;
    const float *x = m->x + g->row * m->width, *query = x + head / (d.heads / d.key_heads) * d.key_size;
    const float *key = query + keys, *gate = x + 2 * keys + d.heads * d.size + head;
    const floats *values = (const floats *)(x + 2 * keys + head * d.size);
    const floats *before = (const floats *)(slot_of(m->states, g->source) + at);
    float *after = slot_of(m->states, g->target) + at, strength = gate[0], decay = gate[d.heads];
    floats change[vectors], out[vectors];
    memset(change, 0, sizeof change);
    memset(out, 0, sizeof out);
    for (int64_t i = 0; i < d.key_size; i++) {
        prefetch(before + (i + 8) * vectors, sizeof out);
        for (int64_t v = 0; v < vectors; v++)
            change[v] = fused(splat(key[i]), before[i * vectors + v], change[v]);
    }
    for (int64_t v = 0; v < vectors; v++)
        change[v] = change_for(values[v], change[v], decay, strength);
    for (int64_t i = 0; i < d.key_size; i++)
        for (int64_t v = 0; v < vectors; v++) {
            floats now = fused(splat(key[i]), change[v], decay * before[i * vectors + v]);
            out[v] = fused(splat(query[i]), now, out[v]);
            stream(after + i * d.size + v * LANES, now);
        }
    end_streams();
    memcpy(m->out + (g->row * d.heads + head) * d.size, out, sizeof out);
}

static void follow_head(const void *job, int64_t index, int thread)
{
    const mixing *m = job;
    const delta_rule *d = m->mixer;
    const step_states *s = m->states;
    int64_t head = index % d->heads, floats = d->key_size * d->size;
    const segment *g = s->segments + s->firsts[index / d->heads];
    const segment *end = s->segments + s->firsts[index / d->heads + 1];
    for (int64_t row = g->row; row < end[-1].row + end[-1].count; row++) {
        float *gate = m->x + (row + 1) * m->width - 2 * d->heads + head, step = gate[d->heads] + d->bias[head];
        gate[0] = 1 / (1 + expf(-gate[0]));
        gate[d->heads] = expf(d->rates[head] * (step > 20 ? step : log1pf(expf(step))));
    }
    if (end == g + 1 && g->count == 1 && g->source >= 0 && d->size % LANES == 0)
        return follow_one_token(m, g, head);
    if (g->source >= 0)
        prefetch(slot_of(s, g->source) + d->offset + head * floats, 4 * floats);
    prefetch(slot_of(s, g->target) + d->offset + head * floats, 4 * floats);
    for (int64_t column = 0; column < d->size; column += 2 * LANES)
        follow_columns(m, g, end, head, column);
}

/* Queries and keys must be normalised already. The gates in x are overwritten. */
static void follow_delta_rule(
    int threads, const delta_rule *d, const step_states *s, float *x, int64_t width, float *out)
{
    share(threads, follow_head, &(mixing){d, s, x, out, width}, s->chunk_count * d->heads);
}
