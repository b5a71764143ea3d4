/* The library's three calls: a linear layer, a whole encoder layer and a whole decoder layer.
 *
 * Activations are float32. A call returns 0, or 1 if its scratch memory could not be had. It checks
 * nothing else: native.py and fused.py mirror these structs, and check every shape.
 */
#define _GNU_SOURCE
#include "attend_many.h"
#include "attend_one.h"
#include "linear.h"

#define MOST_PARTS 16

typedef struct {
    norm attention_norm, mlp_norm;
    matrix qkv, out, up, down;
    head_shape shape;
    int64_t attention_format;
    norm query_norm, key_norm; /* of each head; their weights are NULL in a layer that has none */
} layer;

/* Consecutive positions of one request. `blocks` is where its blocks begin in the step's list. */
typedef struct { int64_t row, count, start, blocks; } chunk;

typedef struct {
    const chunk *chunks;
    const int64_t *blocks;
    int64_t chunk_count, rows, narrow;
} step;

typedef struct {
    const layer *layer;
    int activation;
    float *hidden, *qkv, *attended, *scratch;
    int64_t each; /* floats of scratch for each thread */
    /* The rest is a decoder's. */
    const step *step;
    char *cache;
    const float *cos, *sin;
    int parts; /* of a decoding token's context. Their number decides the sums' order, so no load changes it */
} pass;

typedef struct { const matrix *matrix; const float *x; float *out; } product;

static void multiply_rows(const void *job, int threads, int64_t first, int64_t rows, float *scratch)
{
    const product *p = job;
    const matrix *m = p->matrix;
    project(threads, m, NULL, STORE, p->x + first * m->inputs, rows, p->out + first * m->outputs, scratch);
}

int linear(const matrix *m, const float *x, float *out, int64_t rows, int threads)
{
    float *scratch = scratch_of(threads * packed_floats(m->inputs));
    if (!scratch)
        return 1;
    over_rows(threads, multiply_rows, &(product){m, x, out}, rows, scratch, packed_floats(m->inputs));
    return 0;
}

/* Lay out a layer's memory. Attention uses the scratch while the matrices do not. */
static int prepare(pass *p, int64_t rows, int64_t attention_floats, int threads)
{
    const layer *l = p->layer;
    int64_t qkv = pieces(rows * l->qkv.outputs, 16) * 16, attended = pieces(rows * l->out.inputs, 16) * 16;
    int64_t widest = most(l->qkv.inputs, most(l->out.inputs, l->down.inputs));
    p->each = packed_floats(widest) + packed_floats(l->down.inputs);
    if (!(p->qkv = scratch_of(qkv + attended + most(threads * p->each, attention_floats))))
        return 0;
    p->attended = p->qkv + qkv, p->scratch = p->attended + attended;
    return 1;
}

static void before_attention(const void *job, int threads, int64_t first, int64_t rows, float *scratch)
{
    const pass *p = job;
    const matrix *m = &p->layer->qkv;
    const float *hidden = p->hidden + first * m->inputs;
    float *qkv = p->qkv + first * m->outputs;
    project(threads, m, &p->layer->attention_norm, STORE, hidden, rows, qkv, scratch);
}

static void after_attention(const void *job, int threads, int64_t first, int64_t rows, float *scratch)
{
    const pass *p = job;
    const layer *l = p->layer;
    float *hidden = p->hidden + first * l->qkv.inputs, *middle = scratch;
    scratch += threads * packed_floats(l->down.inputs);
    project(threads, &l->out, NULL, ADD, p->attended + first * l->out.inputs, rows, hidden, scratch);
    project(threads, &l->up, &l->mlp_norm, p->activation, hidden, rows, middle, scratch);
    project(threads, &l->down, NULL, ADD, middle, rows, hidden, scratch);
}

/* hidden is [rows][width], one unit, in which every row sees every other. */
int encoder_layer(const layer *l, float *hidden, int64_t rows, int threads)
{
    head_shape h = l->shape;
    pass p = {.layer = l, .activation = GELU, .hidden = hidden};
    if (!prepare(&p, rows, many_floats(h, rows), threads))
        return 1;
    context memory = {(char *)(p.qkv + h.heads * h.size), qkv_width(h), 0, NULL};
    sequence unit = {h, memory, p.qkv, p.attended, rows, rows, 0};
    WITHOUT_SUBNORMALS {
        over_rows(threads, before_attention, &p, rows, p.scratch, p.each);
        attend_many(threads, l->attention_format, &unit, p.scratch);
        over_rows(threads, after_attention, &p, rows, p.scratch, p.each);
    }
    return 0;
}

/* Turn one token's queries and keys. The sines carry the sign of the half that they multiply. */
static void rotate(head_shape h, float *x, const float *cos, const float *sin)
{
    int64_t half = h.size / 2;
    for (int64_t head = 0; head < h.heads + h.kv_heads; head++, x += h.size)
        for (int64_t i = 0, j = half, left = half; left > 0; i += LANES, j += LANES, left -= LANES) {
            floats first = load(x + i, left), second = load(x + j, left);
            store(x + i, first * load(cos + i, left) + second * load(sin + i, left), left);
            store(x + j, second * load(cos + j, left) + first * load(sin + j, left), left);
        }
}

static void normalize_heads(const layer *l, float *x)
{
    head_shape h = l->shape;
    for (int64_t head = 0; l->query_norm.weight && head < h.heads + h.kv_heads; head++, x += h.size)
        normalize(head < h.heads ? &l->query_norm : &l->key_norm, x, h.size, x);
}

INLINE context context_of(const pass *p, const chunk *c)
{
    head_shape h = p->layer->shape;
    return (context){p->cache, 2 * h.kv_heads * h.size, p->step->narrow, p->step->blocks + c->blocks};
}

static void remember(const void *job, int64_t row, int thread)
{
    const pass *p = job;
    head_shape h = p->layer->shape;
    const chunk *c = p->step->chunks;
    while (row >= c->row + c->count)
        c++;
    float *qkv = p->qkv + row * qkv_width(h);
    context memory = context_of(p, c);
    normalize_heads(p->layer, qkv);
    rotate(h, qkv, p->cos + row * h.size, p->sin + row * h.size);
    store_in(slot_at(memory, c->start + row - c->row), memory.narrow, qkv + h.heads * h.size, memory.stride);
}

static void attend_token_part(const void *job, int64_t index, int thread)
{
    const pass *p = job;
    head_shape h = p->layer->shape;
    const chunk *c = p->step->chunks + index / p->parts;
    if (c->count == 1)
        attend_part(h, context_of(p, c), p->qkv + c->row * qkv_width(h), c->start + 1, index % p->parts,
                    p->parts, p->scratch + index * part_floats(h));
}

static void join_token(const void *job, int64_t index, int thread)
{
    const pass *p = job;
    head_shape h = p->layer->shape;
    const chunk *c = p->step->chunks + index;
    if (c->count == 1)
        join_parts(h, p->scratch + index * p->parts * part_floats(h), p->parts,
                   p->attended + c->row * h.heads * h.size);
}

static void attend(int threads, const pass *p)
{
    head_shape h = p->layer->shape;
    const step *s = p->step;
    share(threads, attend_token_part, p, s->chunk_count * p->parts);
    share(threads, join_token, p, s->chunk_count);
    for (const chunk *c = s->chunks; c < s->chunks + s->chunk_count; c++)
        if (c->count > 1) {
            sequence run = {h, context_of(p, c), p->qkv + c->row * qkv_width(h),
                            p->attended + c->row * h.heads * h.size, c->count, c->start + c->count, 1};
            attend_many(threads, p->layer->attention_format, &run, p->scratch);
        }
}

/* hidden is [rows][width], and cos and sin are [rows][head size]. */
int decoder_layer(
    const layer *l, float *hidden, const float *cos, const float *sin, const step *s, char *cache,
    int threads)
{
    int parts = least(threads, MOST_PARTS);
    int64_t attention_floats = s->chunk_count * parts * part_floats(l->shape);
    for (const chunk *c = s->chunks; c < s->chunks + s->chunk_count; c++)
        if (c->count > 1)
            attention_floats = most(attention_floats, many_floats(l->shape, c->start + c->count));
    pass p = {l, GATE, hidden, .step = s, .cache = cache, .cos = cos, .sin = sin, .parts = parts};
    if (!prepare(&p, s->rows, attention_floats, threads))
        return 1;
    WITHOUT_SUBNORMALS {
        over_rows(threads, before_attention, &p, s->rows, p.scratch, p.each);
        share(threads, remember, &p, s->rows);
        attend(threads, &p);
        over_rows(threads, after_attention, &p, s->rows, p.scratch, p.each);
    }
    return 0;
}
