/* A mixture of experts. Each expert takes all the step's rows that chose it, so its weights are read once.
 *
 * Experts run one after another, which fixes the order of a row's sum.
 */
#pragma once
#include <math.h>

#include "linear.h"

typedef struct {
    const matrix *up, *down; /* [routed + shared] */
    const float *scales;     /* [routed] */
    int64_t routed, top;
    int64_t shared; /* 1 if a last expert takes every row, weighted by the sigmoid of its logit */
    int64_t middle; /* the most outputs of any `up` */
    int64_t activation;
    int64_t normalizes; /* the softmax runs over the chosen experts, and not over all */
    norm norm; /* of an expert's input */
} experts;

typedef struct {
    const experts *experts;
    const float *hidden;
    float *weights, *out; /* [rows][routed + shared], and [rows][width] */
    int64_t expert;
    const int32_t *rows; /* those that chose it */
} mixture;

/* The scratch of one thread. The list of rows comes on top. */
INLINE int64_t expert_floats(const experts *e)
{
    int64_t width = e->up->inputs;
    return packed_floats(width) + packed_floats(e->middle) + packed_floats(most(width, e->middle));
}

/* Turn a row's logits into weights, which are zero for the experts that it does not choose. */
static void route(const void *job, int64_t row, int thread)
{
    const mixture *m = job;
    const experts *e = m->experts;
    float *weights = m->weights + row * (e->routed + e->shared), logits[e->top], total = 0;
    int64_t chosen[e->top];
    for (int64_t k = 0; k < e->top; k++) {
        int64_t best = 0;
        for (int64_t i = 1; i < e->routed; i++)
            best = weights[i] > weights[best] ? i : best;
        chosen[k] = best, logits[k] = weights[best], weights[best] = -__builtin_inff();
        total += expf(logits[k] - logits[0]);
    }
    for (int64_t i = 0; !e->normalizes && i < e->routed; i++)
        total += expf(weights[i] - logits[0]);
    memset(weights, 0, 4 * e->routed);
    for (int64_t k = 0; k < e->top; k++)
        weights[chosen[k]] = expf(logits[k] - logits[0]) / total * e->scales[chosen[k]];
    if (e->shared)
        weights[e->routed] = 1 / (1 + expf(-weights[e->routed]));
    memset(m->out + row * e->up->inputs, 0, 4 * e->up->inputs);
}

static void run_expert(const void *job, int threads, int64_t first, int64_t count, float *scratch)
{
    const mixture *m = job;
    const experts *e = m->experts;
    int64_t width = e->up->inputs;
    float *x = scratch, *middle = x + threads * packed_floats(width);
    scratch = middle + threads * packed_floats(e->middle);
    for (int64_t r = 0; r < count; r++)
        memcpy(x + r * width, m->hidden + m->rows[first + r] * width, 4 * width);
    finish gate = {.activation = e->activation, .gated = 1};
    project(threads, e->up + m->expert, &e->norm, gate, (refinement){0}, (adapters){0}, x, count, middle, scratch);
    project(threads, e->down + m->expert, NULL, (finish){0}, (refinement){0}, (adapters){0}, middle, count, x, scratch);
    for (int64_t r = 0; r < count; r++) {
        int64_t row = m->rows[first + r];
        float weight = m->weights[row * (e->routed + e->shared) + m->expert];
        for (int64_t i = 0; i < width; i += LANES)
            put(m->out + row * width + i, load(x + r * width + i, width - i) * weight, width - i, ADD);
    }
}

/* `logits` is overwritten. `scratch` has `expert_floats` for each thread, and then a word for each row. */
static void mix_experts(
    int threads, const experts *e, const float *hidden, float *logits, int64_t rows, float *out, float *scratch)
{
    int32_t *list = (int32_t *)(scratch + threads * expert_floats(e));
    mixture m = {e, hidden, logits, out, 0, list};
    share(threads, route, &m, rows);
    for (int64_t all = e->routed + e->shared; m.expert < all; m.expert++) {
        int64_t count = 0;
        for (int64_t row = 0; row < rows; row++)
            if (logits[row * all + m.expert] != 0)
                list[count++] = row;
        if (count)
            over_rows(threads, run_expert, &m, count, scratch, expert_floats(e));
    }
}
