/* What a row's LoRA adapter adds to its product with a matrix. All adapters' words are FLOATS, or all PAIRS. */
#pragma once
#include "team.h"

#define RANKS 8 /* of `down`, that a row meets at once */
#define RUN 4   /* rows that take their updates together, so that no sum waits for its last step */

typedef struct {
    const words *down;     /* [rank / RANKS][vectors of a row][RANKS]; a pair's inputs are LANES apart */
    const words *up;       /* [panels][2][width]: each half of a panel reads `width` words of the reduced row, */
    const int32_t *starts; /* [panels][2]: from this one on */
    const floats *gains;   /* [panels][2], or NULL */
    int64_t format, rank, width; /* a rank of 0 leaves the matrix as it is */
} update;

typedef struct {
    const update *const *tables; /* for each row its adapter's updates, by site, or NULL; NULL if no row has one */
    word *reduced;               /* [rows][stride]: a row times `down` */
    int64_t stride;
    const int64_t *order;        /* all the call's rows, with those of each adapter together; or NULL */
} adapters;

/* Those of one block of a call's rows. */
INLINE adapters from_row(adapters a, int64_t row, int is_whole)
{
    return a.tables ? (adapters){a.tables + row, a.reduced + row * a.stride, a.stride, is_whole ? a.order : NULL} : a;
}

INLINE const update *update_of(const adapters *a, int64_t site, int64_t row)
{
    return a->tables && a->tables[row] && a->tables[row][site].rank ? a->tables[row] + site : NULL;
}

INLINE void reduce_in(int format, const update *u, const float *x, int64_t inputs, word *out)
{
    int64_t size = LANES * inputs_in_word(format), count = pieces(inputs, size);
    words row[count];
    for (int64_t i = 0, left = inputs; i < count; i++, x += size, left -= size)
        row[i] = format == PAIRS ? paired(load(x, left), load(x + LANES, left - LANES)) : (words)load(x, left);
    const words *down = u->down;
    for (int64_t first = 0; first < u->rank; first += RANKS, out += RANKS / inputs_in_word(format)) {
        floats sums[RANKS] = {0}, totals[2] = {0};
        for (int64_t i = 0; i < count; i++, down += RANKS)
            UNROLLED for (int r = 0; r < RANKS; r++) {
                __builtin_prefetch((const char *)(down + r) + 2048);
                sums[r] = add_words(format, sums[r], row[i], down[r]);
            }
        UNROLLED for (int r = 0; r < RANKS; r++)
            totals[r % inputs_in_word(format)][r / inputs_in_word(format)] = sum_of(sums[r]);
        words reduced = format == PAIRS ? paired(totals[0], totals[1]) : (words)totals[0];
        memcpy(out, &reduced, 4 * RANKS / inputs_in_word(format));
    }
}

static void reduce(const update *u, const float *x, int64_t inputs, word *out)
{
    u->format == PAIRS ? reduce_in(PAIRS, u, x, inputs, out) : reduce_in(FLOATS, u, x, inputs, out);
}

/* Ask for what these rows will add to a panel, while the panel itself is multiplied. */
INLINE void prefetch_updates(const adapters *a, int64_t site, int64_t panel, int64_t first, int rows)
{
    const update *last = NULL, *u;
    for (int64_t row = first; a->tables && row < first + rows; row++)
        if ((u = update_of(a, site, a->order ? a->order[row] : row)) && u != last) {
            prefetch((last = u)->up + 2 * panel * u->width, 2 * u->width * sizeof(words));
            prefetch(u->starts + 2 * panel, 1);
        }
}

/* For rows whose updates have one width, or that share one. The first three must be constants. */
INLINE void add_alike(
    int format, int rows, int is_shared, const update *const *each, int64_t panel, const word *reduced,
    int64_t stride, floats sums[][2])
{
    int64_t width = each[0]->width;
    const words *up[2 * RUN];
    const word *from[2 * RUN];
    floats added[2 * RUN];
    UNROLLED for (int i = 0; i < 2 * rows; i++) {
        const update *u = each[is_shared ? 0 : i / 2];
        up[i] = u->up + (2 * panel + i % 2) * width;
        from[i] = reduced + i / 2 * stride + u->starts[2 * panel + i % 2];
        added[i] = sums[i / 2][i % 2];
    }
    for (int64_t k = 0; k < width; k++)
        UNROLLED for (int i = 0; i < 2 * rows; i++) {
            if (!is_shared) /* the next panel's, since a processor drops some of a burst of prefetches */
                __builtin_prefetch(up[i] + 2 * width + k);
            added[i] = add_words(format, added[i], up[i][k], from[i][k] + (words){0});
        }
    UNROLLED for (int i = 0; i < 2 * rows; i++) {
        const floats *gains = each[is_shared ? 0 : i / 2]->gains;
        if (gains)
            added[i] *= gains[2 * panel + i % 2];
        sums[i / 2][i % 2] = added[i];
    }
}

#define ADD_ALIKE(...) (u->format == PAIRS ? add_alike(PAIRS, __VA_ARGS__) : add_alike(FLOATS, __VA_ARGS__))

static void add_updates(const adapters *a, int64_t site, int64_t panel, int64_t first, int rows, floats sums[][2])
{
    const update *each[BLOCK_ROWS];
    for (int r = 0; r < rows; r++)
        each[r] = update_of(a, site, first + r);
    for (int r = 0, alike; r < rows; r += alike == RUN ? RUN : 1) {
        const update *u = each[r];
        const word *reduced = a->reduced + (first + r) * a->stride;
        int same = 0;
        for (alike = 0; alike < least(RUN, rows - r) && each[r + alike] && each[r + alike]->width == u->width;)
            same += each[r + alike++] == u;
        if (same == RUN)
            ADD_ALIKE(RUN, 1, each + r, panel, reduced, a->stride, sums + r);
        else if (alike == RUN)
            ADD_ALIKE(RUN, 0, each + r, panel, reduced, a->stride, sums + r);
        else if (u)
            ADD_ALIKE(1, 0, each + r, panel, reduced, a->stride, sums + r);
    }
}
