/* What a row's LoRA adapter adds to its product with a matrix. Rows are taken one by one, in float32. */
#pragma once
#include "tile.h"

typedef struct {
    const float *down;     /* [rank][inputs] */
    const floats *up;      /* [panels][2][width]: each half of a panel reads `width` of the rank's values, */
    const int32_t *starts; /* [panels][2]: from this one on */
    const floats *gains;   /* [panels][2], or NULL */
    int64_t rank, width;   /* a rank of 0 leaves the matrix as it is */
} update;

typedef struct {
    const update *const *tables; /* for each row its adapter's updates, by site, or NULL; NULL if no row has one */
    float *reduced;              /* [rows][stride]: a row times `down` */
    int64_t stride;
} adapters;

INLINE adapters from_row(adapters a, int64_t row)
{
    return a.tables ? (adapters){a.tables + row, a.reduced + row * a.stride, a.stride} : a;
}

INLINE const update *update_of(const adapters *a, int64_t site, int64_t row)
{
    return a->tables && a->tables[row] && a->tables[row][site].rank ? a->tables[row] + site : NULL;
}

static void reduce(const update *u, const float *x, int64_t inputs, float *out)
{
    enum { AT_ONCE = 8 };
    for (int64_t first = 0; first < u->rank; first += AT_ONCE) {
        const float *rows[AT_ONCE];
        floats sums[AT_ONCE] = {0};
        UNROLLED for (int r = 0; r < AT_ONCE; r++)
            rows[r] = u->down + least(first + r, u->rank - 1) * inputs;
        int64_t i = 0;
        for (; i + LANES <= inputs; i += LANES)
            UNROLLED for (int r = 0; r < AT_ONCE; r++)
                sums[r] = fused(load(x + i, LANES), load(rows[r] + i, LANES), sums[r]);
        for (int r = 0; i < inputs && r < AT_ONCE; r++)
            sums[r] = fused(load(x + i, inputs - i), load(rows[r] + i, inputs - i), sums[r]);
        for (int r = 0; r < least(AT_ONCE, u->rank - first); r++)
            out[first + r] = sum_of(sums[r]);
    }
}

/* Ask for what these rows will add to a panel, while the panel itself is multiplied. */
INLINE void prefetch_updates(const adapters *a, int64_t site, int64_t panel, int64_t first, int rows)
{
    const update *last = NULL, *u;
    for (int64_t row = first; a->tables && row < first + rows; row++)
        if ((u = update_of(a, site, row)) && u != last)
            prefetch((last = u)->up + 2 * panel * u->width, 2 * u->width * sizeof(floats));
}

static void add_updates(const adapters *a, int64_t site, int64_t panel, int64_t first, int rows, floats sums[][2])
{
    for (int r = 0; r < rows; r++) {
        const update *u = update_of(a, site, first + r);
        if (!u)
            continue;
        const floats *up = u->up + 2 * panel * u->width;
        const float *reduced = a->reduced + (first + r) * a->stride;
        const float *low = reduced + u->starts[2 * panel], *high = reduced + u->starts[2 * panel + 1];
        floats added[2] = {0};
        for (int64_t k = 0; k < u->width; k++) {
            added[0] = fused(splat(low[k]), up[k], added[0]);
            added[1] = fused(splat(high[k]), up[u->width + k], added[1]);
        }
        for (int half = 0; half < 2; half++)
            sums[r][half] = (sums[r][half] + added[half]) * (u->gains ? u->gains[2 * panel + half] : splat(1));
    }
}
