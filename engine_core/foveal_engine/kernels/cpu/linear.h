/* A linear layer, with the normalisation before it and the activation or the residual sum after it. */
#pragma once
#include "team.h"

#define AHEAD_BYTES 4096 /* how far ahead of a lone tile the weight is fetched */

typedef struct {
    const words *weight;        /* panels, as tile.h lays them out */
    const float *bias, *scales; /* [panels][PANEL]; only BYTES has scales */
    int64_t format, inputs, outputs, panels;
} matrix;

typedef struct {
    const float *weight, *bias; /* RMS normalisation has no bias, and leaves the mean in */
    double eps;
} norm;

/* With GATE, a panel holds LANES gates and then the LANES outputs that they weigh. */
enum finish { STORE, ADD, GELU, GATE };

/* The floats that BLOCK_ROWS packed rows can take, in any format. */
INLINE int64_t packed_floats(int64_t inputs) { return BLOCK_ROWS * (pieces(inputs, STEPS) + 1) * STEPS; }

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

#define ROWS_CASE(n) \
    case n: \
        if (n <= TILE) \
            multiply_tile(format, n, TILE, x, panel, chunks, ahead, sums); \
        break;

#define FOR_FORMAT(name, constant) \
    static __attribute__((noinline)) void name( \
        int rows, const word *x, const words *panel, int64_t chunks, lookahead ahead, floats sums[][2]) \
    { \
        const int format = constant; \
        switch (rows) { \
            ROWS_CASE(1) ROWS_CASE(2) ROWS_CASE(3) ROWS_CASE(4) ROWS_CASE(5) ROWS_CASE(6) \
            ROWS_CASE(7) ROWS_CASE(8) ROWS_CASE(9) ROWS_CASE(10) ROWS_CASE(11) ROWS_CASE(12) \
        } \
    }

FOR_FORMAT(multiply_widened, WIDENED)
FOR_FORMAT(multiply_pairs, PAIRS)
FOR_FORMAT(multiply_bytes, BYTES)

static void finish_tile(const matrix *m, int finish, int64_t panel, int rows, floats sums[][2], float *out)
{
    const floats *bias = (const floats *)m->bias + 2 * panel;
    int64_t column = panel * (finish == GATE ? LANES : PANEL), left = m->outputs - column;
    floats scales[2] = {splat(1), splat(1)};
    if (m->scales)
        memcpy(scales, m->scales + panel * PANEL, sizeof scales);
    out += column;
    for (int r = 0; r < rows; r++, out += m->outputs) {
        floats low = sums[r][0] * scales[0] + bias[0], high = sums[r][1] * scales[1] + bias[1];
        if (finish == GATE) {
            store(out, times_sigmoid(low, low) * high, left);
            continue;
        }
        if (finish == ADD)
            low += load(out, left), high += load(out + LANES, left - LANES);
        else if (finish == GELU)
            low = gelu(low), high = gelu(high);
        store(out, low, left);
        store(out + LANES, high, left - LANES);
    }
}

static void pack_rows(const matrix *m, const norm *n, const float *x, range rows, int height, word *packed)
{
    int64_t tile_words = chunks_for(m->format, m->inputs) * chunk_words(m->format, TILE);
    float normal[n ? m->inputs : 1];
    for (int64_t r = rows.first; r < rows.end; r++) {
        const float *row = x + r * m->inputs;
        word *tile = packed + r / height * tile_words;
        if (n)
            normalize(n, row, m->inputs, normal), row = normal;
        if (m->format == BYTES)
            pack_row(BYTES, row, m->inputs, tile, TILE, r % height);
        else if (m->format == PAIRS)
            pack_row(PAIRS, row, m->inputs, tile, TILE, r % height);
        else
            pack_row(WIDENED, row, m->inputs, tile, TILE, r % height);
    }
}

/* out = finish(norm(x) * weight^T + bias). x is [rows][inputs], out is [rows][outputs], n may be NULL. */
static void project(
    team t, const matrix *m, const norm *n, int finish, const float *x, int64_t rows, float *out,
    float *scratch)
{
    word *packed = (word *)scratch;
    int64_t tiles = most(pieces(rows, TILE), 1), height = pieces(rows, tiles); /* 16 rows are 8 and 8 */
    pack_rows(m, n, x, share_of(t, rows), height, packed);
    meet(t);
    __auto_type multiply =
        m->format == BYTES ? multiply_bytes : m->format == PAIRS ? multiply_pairs : multiply_widened;
    int64_t chunks = chunks_for(m->format, m->inputs);
    int64_t tile_words = chunks * chunk_words(m->format, TILE), steps = chunks * STEPS;
    int64_t step_bytes = step_vectors(m->format) * sizeof(words), pace = pieces(step_bytes, tiles);
    range panels = share_of(t, m->panels);
    for (int64_t p = panels.first; p < panels.end; p++) {
        const words *panel = m->weight + p * steps * step_vectors(m->format);
        /* Several tiles fetch the next panel between them, so that memory is read at an even rate. */
        const char *next = (const char *)panel + (tiles > 1 ? steps * step_bytes : AHEAD_BYTES);
        for (int64_t i = 0; i * height < rows; i++) {
            floats sums[TILE][2] __attribute__((aligned(64)));
            int count = least(rows - i * height, height);
            lookahead ahead = {next + i * steps * pace, pace};
            multiply(count, packed + i * tile_words, panel, chunks, ahead, sums);
            finish_tile(m, finish, p, count, sums, out + i * height * m->outputs);
        }
    }
    meet(t);
}
