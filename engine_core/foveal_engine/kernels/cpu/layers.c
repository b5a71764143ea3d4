/* The library's calls: a linear map, a layer that is given as a list of instructions, and those of tower.h.
 *
 * Activations are float32. A call returns 0, or 1 if its scratch memory could not be had. It checks
 * nothing else: instructions.py mirrors these structs, and layers/builder.py checks every shape.
 */
#define _GNU_SOURCE
#include "attend_many.h"
#include "attend_one.h"
#include "experts.h"
#include "linear.h"
#include "recurrent.h"

#define MOST_PARTS 16

/* The kinds before ATTEND_CACHED work on each row by itself. */
enum kind {
    PROJECT, NORMALIZE, ROTATE, ROTATE_PAIRS, REMEMBER, SCALE,
    ATTEND_CACHED, ATTEND_ALL, CONVOLVE, DELTA_RULE, EXPERTS,
};

/* Where an instruction's rows lie. Those before FIRST hold all rows, and the others one block of rows. */
enum place { HIDDEN, LAYER_INPUT, PROJECTED, ATTENDED, FIRST, SECOND, PLACES };

typedef struct {
    int64_t kind, source, target;
    int64_t inputs, outputs; /* the width of a row at `source`, and at `target` */
    finish finish;           /* NORMALIZE and SCALE read only `join` */
    matrix matrix;
    norm norm;                 /* unless its weight is NULL, PROJECT applies it first, and SCALE takes that weight */
    int64_t first, runs, size; /* NORMALIZE takes `runs` runs of `size` values, from `first` on, where PROJECT writes */
    head_shape heads;          /* ROTATE turns the first `size` values of each; SCALE reads `scale` */
    int64_t arithmetic;        /* attention's */
    const void *details;       /* a `convolution`, a `delta_rule` or `experts` */
} instruction;

typedef struct {
    const instruction *instructions;
    int64_t count, widths[PLACES], widest_input; /* the widest row at each place, and of any matrix */
} program;

/* Consecutive positions of one request. `blocks` is the index of its block 0 in the step's list. */
typedef struct { int64_t row, count, start, blocks; } chunk;

typedef struct {
    const chunk *chunks;
    const int64_t *blocks;
    const int64_t *ends; /* for each row, the position after the last that it sees; NULL if that is itself */
    int64_t chunk_count, narrow, window, stride;
} step;

typedef struct {
    const program *program;
    const instruction *first, *end; /* those that run now */
    float *places[PLACES];
    int64_t rows, row; /* the call's count, and the first one of the block at hand */
    const float *cos, *sin;
    const step *step;
    char *cache;
    const step_states *states;
    refinement refinement;
    adapters adapters;
    float *scratch;
    int parts; /* of a decoding token's context. Their number decides the sums' order, so no load changes it */
} pass;

typedef struct { const matrix *matrix; const float *x; float *out; } product;

static void multiply_rows(const void *job, int threads, int64_t first, int64_t rows, float *scratch)
{
    const product *p = job;
    const matrix *m = p->matrix;
    project(threads, m, NULL, (finish){0}, (refinement){0}, (adapters){0}, p->x + first * m->inputs, rows,
            p->out + first * m->outputs, scratch);
}

int linear(const matrix *m, const float *x, float *out, int64_t rows, int threads)
{
    float *scratch = scratch_of(threads * packed_floats(m->inputs));
    if (!scratch)
        return 1;
    over_rows(threads, multiply_rows, &(product){m, x, out}, rows, scratch, packed_floats(m->inputs));
    return 0;
}

/* Row `index` of the block at hand. */
INLINE float *row_at(const pass *p, int64_t place, int64_t width, int64_t index)
{
    return p->places[place] + ((place < FIRST ? p->row : 0) + index) * width;
}

static void normalize_runs(const instruction *in, const float *x, float *out)
{
    float normal[in->size];
    for (int64_t run = 0, at = in->first; run < in->runs; run++, at += in->size) {
        normalize(&in->norm, x + at, in->size, in->finish.join ? normal : out + at);
        for (int64_t i = 0, left = in->size; in->finish.join && left > 0; i += LANES, left -= LANES)
            put(out + at + i, load(normal + i, left), left, in->finish.join);
    }
}

/* Turn one token's queries and keys. The sines carry the sign of the half that they multiply. */
static void rotate(head_shape h, int64_t turned, float *x, const float *cos, const float *sin)
{
    int64_t half = turned / 2;
    for (int64_t head = 0; head < h.heads + h.kv_heads; head++, x += h.size)
        for (int64_t i = 0, j = half, left = half; left > 0; i += LANES, j += LANES, left -= LANES) {
            floats first = load(x + i, left), second = load(x + j, left);
            store(x + i, first * load(cos + i, left) + second * load(sin + i, left), left);
            store(x + j, second * load(cos + j, left) + first * load(sin + j, left), left);
        }
}

/* The same, where neighbours turn together. */
static void rotate_pairs(head_shape h, int64_t turned, float *x, const float *cos, const float *sin)
{
    typedef uint64_t pairs VECTOR(4 * LANES);
    for (int64_t head = 0; head < h.heads + h.kv_heads; head++, x += h.size)
        for (int64_t i = 0, left = turned; left > 0; i += LANES, left -= LANES) {
            floats values = load(x + i, left), swapped = (floats)((pairs)values << 32 | (pairs)values >> 32);
            store(x + i, values * load(cos + i, left) + swapped * load(sin + i, left), left);
        }
}

static void scale_row(const instruction *in, const float *x, float *out)
{
    for (int64_t i = 0, left = in->inputs; left > 0; i += LANES, left -= LANES) {
        floats factors = in->norm.weight ? load(in->norm.weight + i, left) : splat(in->heads.scale);
        put(out + i, load(x + i, left) * factors, left, in->finish.join);
    }
}

INLINE context context_of(const pass *p, const chunk *c)
{
    return (context){p->cache, p->step->stride, p->step->narrow, p->step->blocks + c->blocks};
}

/* Write one token's keys and values to its slot in the cache. */
static void remember(const pass *p, head_shape h, int64_t row, const float *qkv)
{
    const chunk *c = p->step->chunks;
    while (row >= c->row + c->count)
        c++;
    context memory = context_of(p, c);
    char *slot = slot_at(memory, c->start + row - c->row);
    store_in(slot, memory.narrow, qkv + h.heads * h.size, 2 * h.kv_heads * h.size);
}

static void run_row(const void *job, int64_t index, int thread)
{
    const pass *p = job;
    for (const instruction *in = p->first; in < p->end; in++) {
        float *x = row_at(p, in->source, in->inputs, index);
        int64_t row = p->row + index;
        if (in->kind == NORMALIZE)
            normalize_runs(in, x, row_at(p, in->target, in->outputs, index));
        else if (in->kind == SCALE)
            scale_row(in, x, row_at(p, in->target, in->outputs, index));
        else if (in->kind == ROTATE)
            rotate(in->heads, in->size, x, p->cos + row * in->size, p->sin + row * in->size);
        else if (in->kind == ROTATE_PAIRS)
            rotate_pairs(in->heads, in->size, x, p->cos + row * in->size, p->sin + row * in->size);
        else
            remember(p, in->heads, row, x);
    }
}

/* Take one block of rows through the instructions, so that it stays in the core's own cache. */
static void run_block_of_rows(const void *job, int threads, int64_t row, int64_t rows, float *scratch)
{
    const pass *whole = job;
    pass p = *whole;
    p.row = row;
    if (p.refinement.except)
        p.refinement.except += row;
    for (int place = FIRST; place < PLACES; place++)
        p.places[place] = scratch, scratch += threads * packed_floats(p.program->widths[place]);
    for (; p.first < whole->end; p.first = p.end) {
        const instruction *in = p.first;
        p.end = in + 1;
        if (in->kind == PROJECT) {
            float *out = row_at(&p, in->target, in->outputs, 0) + in->first;
            project(threads, &in->matrix, in->norm.weight ? &in->norm : NULL, in->finish, p.refinement,
                    from_row(p.adapters, row, rows == p.rows), row_at(&p, in->source, in->inputs, 0), rows, out,
                    scratch);
            continue;
        }
        while (p.end < whole->end && p.end->kind != PROJECT)
            p.end++;
        share(threads, run_row, &p, rows);
    }
}

INLINE int64_t first_visible(const step *s, const chunk *c) { return most(c->start + 1 - s->window, 0); }

static void attend_token_part(const void *job, int64_t index, int thread)
{
    const pass *p = job;
    head_shape h = p->first->heads;
    const chunk *c = p->step->chunks + index / p->parts;
    if (c->count == 1)
        attend_part(h, context_of(p, c), p->places[PROJECTED] + c->row * qkv_width(h),
                    first_visible(p->step, c), c->start + 1, index % p->parts, p->parts,
                    p->scratch + index * part_floats(h));
}

static void join_token(const void *job, int64_t index, int thread)
{
    const pass *p = job;
    head_shape h = p->first->heads;
    const chunk *c = p->step->chunks + index;
    if (c->count == 1)
        join_parts(h, p->scratch + index * p->parts * part_floats(h), p->parts,
                   p->places[ATTENDED] + c->row * h.heads * h.size);
}

static void attend_cached(int threads, const pass *p)
{
    head_shape h = p->first->heads;
    const step *s = p->step;
    share(threads, attend_token_part, p, s->chunk_count * p->parts);
    share(threads, join_token, p, s->chunk_count);
    for (const chunk *c = s->chunks; c < s->chunks + s->chunk_count; c++)
        if (c->count > 1) {
            sequence run = {h, context_of(p, c), p->places[PROJECTED] + c->row * qkv_width(h),
                            p->places[ATTENDED] + c->row * h.heads * h.size, c->count,
                            .first = first_visible(s, c), .end = c->start + c->count, .causal = 1,
                            .window = s->window, .ends = s->ends ? s->ends + c->row : NULL};
            attend_many(threads, p->first->arithmetic, &run, p->scratch);
        }
}

/* The scratch that an instruction over all rows needs, if any. */
static int64_t mixer_floats(const pass *p, const instruction *in, int threads)
{
    if (in->kind == EXPERTS)
        return threads * expert_floats(in->details) + p->rows;
    if (in->kind != ATTEND_CACHED)
        return 0;
    const step *s = p->step;
    int64_t floats = s->chunk_count * p->parts * part_floats(in->heads);
    for (const chunk *c = s->chunks; c < s->chunks + s->chunk_count; c++)
        if (c->count > 1)
            floats = most(floats, many_floats(in->heads, c->start + c->count - first_visible(s, c)));
    return floats;
}

/* The scratch that a thread needs for a block of rows. */
INLINE int64_t block_floats(const program *l)
{
    return packed_floats(l->widest_input) + packed_floats(l->widths[FIRST]) + packed_floats(l->widths[SECOND]);
}

/* hidden is [rows][width], and cos and sin are [rows][values that turn]. What no instruction reads may be NULL.
 * `media` marks the rows that are no text, if any. Rounding those matters little, so they are not refined.
 */
int run_layer(
    const program *l, float *hidden, int64_t rows, const float *cos, const float *sin, const step *s,
    char *cache, const step_states *states, float *layer_input, const uint8_t *media, const adapters *a, int threads)
{
    const instruction *end = l->instructions + l->count;
    pass p = {l, l->instructions, .places = {hidden, layer_input}, .rows = rows, .cos = cos, .sin = sin,
              .step = s, .cache = cache, .states = states, .refinement = {1, media},
              .adapters = a ? *a : (adapters){0}, .parts = least(threads, MOST_PARTS)};

    /* Attention and the blocks of rows take turns with the scratch. */
    int64_t each = block_floats(l);
    int64_t projected = pieces(rows * l->widths[PROJECTED], 16) * 16;
    int64_t attended = pieces(rows * l->widths[ATTENDED], 16) * 16, scratch = threads * each;
    for (const instruction *in = p.first; in < end; in++)
        scratch = most(scratch, mixer_floats(&p, in, threads));
    if (!(p.places[PROJECTED] = scratch_of(projected + attended + scratch)))
        return 1;
    p.places[ATTENDED] = p.places[PROJECTED] + projected, p.scratch = p.places[ATTENDED] + attended;

    WITHOUT_SUBNORMALS for (; p.first < end; p.first = p.end) {
        p.end = p.first + 1;
        if (p.first->kind == ATTEND_CACHED)
            attend_cached(threads, &p);
        else if (p.first->kind == CONVOLVE)
            convolve(threads, p.first->details, states, p.places[PROJECTED], p.first->inputs);
        else if (p.first->kind == DELTA_RULE)
            follow_delta_rule(threads, p.first->details, states, p.places[PROJECTED], p.first->inputs,
                              p.places[ATTENDED]);
        else if (p.first->kind == EXPERTS)
            mix_experts(threads, p.first->details, hidden, p.places[PROJECTED], rows, p.places[ATTENDED], p.scratch);
        else {
            while (p.end < end && p.end->kind < ATTEND_CACHED)
                p.end++;
            over_rows(threads, run_block_of_rows, &p, rows, p.scratch, each);
        }
    }
    return 0;
}

#include "tower.h"
