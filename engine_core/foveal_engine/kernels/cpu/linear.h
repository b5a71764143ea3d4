/* A linear layer, with the normalisation before it and the activation or the residual sum after it. */
#pragma once
#include "grouped.h"
#include "lora.h"
#include "team.h"

typedef struct {
    const words *weight;        /* panels, as tile.h or grouped.h lays them out */
    const float *bias;          /* [panels][PANEL], or NULL */
    const floats *scales;       /* for BYTES, [panels][chunks][PANEL] */
    int64_t format, inputs, outputs, panels;
    int64_t site;               /* its number in an adapter's updates */
    grouping grouping;
} matrix;

typedef struct {
    const float *weight, *bias; /* RMS normalisation has no bias, and leaves the mean in */
    double eps;
} norm;

enum activation { NONE, SILU, GELU, SIGMOID, EXACT_GELU, QUICK_GELU };
enum join { REPLACE, ADD, MULTIPLY };

/* What happens to a product on its way out. */
typedef struct {
    int64_t activation;
    int64_t gated; /* a panel holds LANES gates, and then the LANES outputs that they weigh */
    int64_t join;  /* with what is there already */
    int64_t gap;   /* values between a row's end and the next row, which other matrices write */
    const float *bounds; /* if not NULL, the least and the most of an input, and then of a product */
} finish;

/* Which rows meet a matrix of BYTES as two terms of bytes, the second for what the first misses. */
typedef struct {
    int is_on;
    const uint8_t *except; /* for each row, or NULL */
} refinement;

INLINE int terms_of(refinement r, int64_t row) { return 1 + (r.is_on && !(r.except && r.except[row])); }

/* The floats that BLOCK_ROWS packed rows can take, in any format. */
INLINE int64_t packed_floats(int64_t inputs) { return BLOCK_ROWS * (pieces(inputs, STEPS) + 2) * STEPS; }

static void normalize(const norm *n, const float *x, int64_t count, float *out)
{
    floats sum = {0}, squares = {0};
    for (int64_t i = 0; n->bias && i < count; i += LANES)
        sum += load(x + i, count - i);
    float mean = sum_of(sum) / count;
    for (int64_t i = 0; i < count; i += LANES) {
        store(out + i, load(x + i, count - i) - mean, count - i);
        floats centred = load(out + i, count - i);
        squares += centred * centred;
    }
    float gain = 1 / __builtin_sqrtf(sum_of(squares) / count + (float)n->eps);
    for (int64_t i = 0; i < count; i += LANES) {
        floats scaled = load(out + i, count - i) * gain * load(n->weight + i, count - i);
        if (n->bias)
            scaled += load(n->bias + i, count - i);
        store(out + i, scaled, count - i);
    }
}

/* A product is compiled for each number of rows, which it knows as `count`. */
#define ROWS_CASE(n, limit, product) \
    case n: \
        if (n <= limit) { \
            const int count = n; \
            product; \
        } \
        break;

#define FOR_ROWS(rows, ...) \
    switch (rows) { \
        ROWS_CASE(1, __VA_ARGS__) ROWS_CASE(2, __VA_ARGS__) ROWS_CASE(3, __VA_ARGS__) ROWS_CASE(4, __VA_ARGS__) \
        ROWS_CASE(5, __VA_ARGS__) ROWS_CASE(6, __VA_ARGS__) ROWS_CASE(7, __VA_ARGS__) ROWS_CASE(8, __VA_ARGS__) \
        ROWS_CASE(9, __VA_ARGS__) ROWS_CASE(10, __VA_ARGS__) ROWS_CASE(11, __VA_ARGS__) ROWS_CASE(12, __VA_ARGS__) \
    }

#define PRODUCT(name) \
    static __attribute__((noinline)) void name( \
        int rows, const word *x, const words *panel, const floats *scales, int64_t chunks, lookahead ahead, \
        floats sums[][2])

PRODUCT(multiply_widened)
{
    FOR_ROWS(rows, TILE, multiply_tile(WIDENED, count, TILE, BY_ROWS, x, panel, chunks, ahead, sums))
}

PRODUCT(multiply_pairs)
{
    FOR_ROWS(rows, TILE, multiply_tile(PAIRS, count, TILE, BY_ROWS, x, panel, chunks, ahead, sums))
}

PRODUCT(multiply_singles)
{
    FOR_ROWS(rows, TILE, multiply_tile(FLOATS, count, TILE, BY_ROWS, x, panel, chunks, ahead, sums))
}

PRODUCT(multiply_bytes)
{
    int first = rows > BYTE_ROWS ? rows / 2 : rows;
    FOR_ROWS(first, BYTE_ROWS, multiply_byte_rows(count, 0, x, panel, scales, chunks, ahead, sums))
    FOR_ROWS(rows - first, TILE - BYTE_ROWS,
             multiply_byte_rows(count, first, x, panel, scales, chunks, (lookahead){0}, sums + first))
}

INLINE floats activate(int activation, floats x)
{
    if (activation == SIGMOID)
        return times_sigmoid(splat(1), x);
    if (activation == EXACT_GELU)
        return exact_gelu(x);
    if (activation == QUICK_GELU)
        return times_sigmoid(x, 1.702f * x);
    return activation == SILU ? times_sigmoid(x, x) : activation == GELU ? gelu(x) : x;
}

INLINE void put(float *to, floats values, int64_t count, int join)
{
    if (join)
        values = join == ADD ? values + load(to, count) : values * load(to, count);
    store(to, values, count);
}

static void finish_tile(const matrix *m, finish f, int64_t panel, int rows, floats sums[][2], float *out)
{
    int64_t column = panel * (f.gated ? LANES : PANEL), left = m->outputs - column;
    floats bias[2] = {0};
    if (m->bias)
        memcpy(bias, m->bias + panel * PANEL, sizeof bias);
    out += column;
    for (int r = 0; r < rows; r++, out += m->outputs + f.gap) {
        floats low = sums[r][0] + bias[0], high = sums[r][1] + bias[1];
        if (f.bounds)
            low = within(low, f.bounds + 2), high = within(high, f.bounds + 2);
        low = activate(f.activation, low);
        if (f.gated)
            low *= high;
        else
            put(out + LANES, activate(f.activation, high), left - LANES, f.join);
        put(out, low, left, f.join);
    }
}

typedef struct {
    const matrix *matrix;
    const norm *norm;
    finish finish;
    const float *x;
    float *out;
    word *packed;
    int64_t rows, tiles, height;
    refinement refinement;
    int terms; /* the packed rows that a row takes. If any needs two, the others' second is zero */
    adapters adapters;
} projection;

static void pack_input(const void *job, int64_t index, int thread)
{
    const projection *p = job;
    int64_t r = p->adapters.order ? p->adapters.order[index] : index; /* so one thread reads an adapter */
    const matrix *m = p->matrix;
    const float *row = p->x + r * m->inputs;
    int64_t place = r * p->terms;
    word *tile = p->packed + place / p->height * chunks_for(m->format, m->inputs) * chunk_words(m->format, TILE);
    float normal[p->norm || p->finish.bounds ? m->inputs : 1];
    if (p->norm)
        normalize(p->norm, row, m->inputs, normal), row = normal;
    if (p->finish.bounds) {
        for (int64_t i = 0, left = m->inputs; left > 0; i += LANES, left -= LANES)
            store(normal + i, within(load(row + i, left), p->finish.bounds), left);
        row = normal;
    }
    const update *u = update_of(&p->adapters, m->site, r);
    if (u)
        reduce(u, row, m->inputs, p->adapters.reduced + r * p->adapters.stride);
    if (m->format == GROUPED)
        pack_grouped_row(&m->grouping, row, m->inputs, p->packed, p->rows, r);
    else if (m->format == BYTES && terms_of(p->refinement, r) == 1) /* as a constant, it drops the remainder */
        pack_bytes(row, m->inputs, tile, TILE, place % p->height, 1);
    else if (m->format == BYTES)
        pack_bytes(row, m->inputs, tile, TILE, place % p->height, 2);
    else if (m->format == PAIRS)
        pack_row(PAIRS, row, m->inputs, tile, TILE, r % p->height);
    else
        pack_row(WIDENED, row, m->inputs, tile, TILE, r % p->height);
}

static void multiply_panel(const void *job, int64_t index, int thread)
{
    const projection p = *(const projection *)job;
    const matrix *m = p.matrix;
    static __typeof__(multiply_bytes) *const products[] = {
        [WIDENED] = multiply_widened, [PAIRS] = multiply_pairs, [BYTES] = multiply_bytes, [FLOATS] = multiply_singles};
    __auto_type multiply = products[m->format];
    int64_t chunks = chunks_for(m->format, m->inputs);
    int64_t tile_words = chunks * chunk_words(m->format, TILE), steps = chunks * STEPS;
    int64_t step_bytes = step_vectors(m->format) * sizeof(words), pace = pieces(step_bytes, p.tiles);
    const words *panel = m->weight + index * steps * step_vectors(m->format);
    /* Several tiles fetch the next panel between them, so that memory is read at an even rate. */
    const char *next = (const char *)panel + (p.tiles > 1 ? steps * step_bytes : AHEAD_BYTES);
    const floats *scales = m->format == BYTES ? m->scales + 2 * index * chunks : NULL;
    for (int64_t i = 0, row = 0; row < p.rows; i++, row += p.height / p.terms) {
        floats sums[TILE][2] __attribute__((aligned(64)));
        int count = least(p.rows - row, p.height / p.terms);
        lookahead ahead = {next + i * steps * pace, pace};
        prefetch_updates(&p.adapters, m->site, index, row, count);
        multiply(count * p.terms, p.packed + i * tile_words, panel, scales, chunks, ahead, sums);
        for (int r = 0; p.terms == 2 && r < count; r++)
            sums[r][0] = sums[2 * r][0] + sums[2 * r + 1][0], sums[r][1] = sums[2 * r][1] + sums[2 * r + 1][1];
        if (p.adapters.tables)
            add_updates(&p.adapters, m->site, index, row, count, sums);
        finish_tile(m, p.finish, index, count, sums, p.out + row * (m->outputs + p.finish.gap));
    }
}

static void multiply_grouped_panel(const void *job, int64_t index, int thread)
{
    const projection *p = job;
    const matrix *m = p->matrix;
    int size = row_words(m->grouping.row_bits);
    for (int64_t first = 0; first < p->rows; first += BLOCK_ROWS) {
        floats sums[BLOCK_ROWS][2] __attribute__((aligned(64)));
        packed_rows rows = {p->packed + first * size, least(p->rows - first, BLOCK_ROWS), p->rows * size};
        prefetch_updates(&p->adapters, m->site, index, first, rows.count);
        multiply_grouped(&m->grouping, m->weight, index, pieces(m->inputs, CHUNK), rows, sums);
        if (p->adapters.tables)
            add_updates(&p->adapters, m->site, index, first, rows.count, sums);
        finish_tile(m, p->finish, index, rows.count, sums, p->out + first * (m->outputs + p->finish.gap));
    }
}

/* out = f(norm(x) * weight^T + bias). x is [rows][inputs], out is [rows][outputs], n may be NULL. */
static void project(
    int threads, const matrix *m, const norm *n, finish f, refinement r, adapters a, const float *x, int64_t rows,
    float *out, float *scratch)
{
    int64_t refined = 0;
    for (int64_t row = 0; m->format == BYTES && row < rows; row++)
        refined += terms_of(r, row) - 1;
    int terms = 1 + (refined > 0);
    int64_t tiles = most(pieces(rows * terms, TILE), 1), height = pieces(rows, tiles) * terms; /* 16 are 8 and 8 */
    if (refined && refined < rows)
        memset(scratch, 0, 4 * tiles * chunks_for(BYTES, m->inputs) * chunk_words(BYTES, TILE));
    projection p = {m, n, f, x, out, (word *)scratch, rows, tiles, height, r, terms, a};
    share(threads, pack_input, &p, rows);
    share(threads, m->format == GROUPED ? multiply_grouped_panel : multiply_panel, &p, m->panels);
}
