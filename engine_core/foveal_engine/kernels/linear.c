/* out = x * weight^T + bias, in float32 arithmetic over weights that are stored as bfloat16.
 *
 * Widening a bfloat16 is exact, so this is the float32 product at half the memory traffic. Each
 * output is summed in the same order whatever the number of rows, so batching never changes it.
 *
 * The weight comes in panels of PANEL outputs, as [panels][inputs][LANES] words of 32 bits. Word l
 * holds output l in its low half and output LANES + l in its high half, so that a shift and a mask
 * widen one load into two vectors. LANES is given by the build: 8 for AVX2, 16 for AVX-512.
 */
#include <stdint.h>

#define PANEL (2 * LANES)
#define TILE (LANES == 16 ? 12 : 6)  /* rows whose sums fit in the registers */
#define BLOCK_BYTES (256 * 1024)     /* rows of x that stay in L2 while the panels stream past */
#define AHEAD (2048 / (4 * LANES))   /* how many loads ahead the weight is prefetched */

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4)));

/* Inlined with `rows` a constant, which keeps the sums in registers. */
static inline __attribute__((always_inline)) void tile(
    int rows, const float *x, const words *panel, const float *bias, float *out, int64_t inputs,
    int64_t outputs)
{
    floats low[TILE], high[TILE];
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++)
        low[r] = high[r] = (floats){0};
#pragma GCC unroll 4
    for (int64_t k = 0; k < inputs; k++) {
        __builtin_prefetch(panel + k + AHEAD);
        floats first = (floats)(panel[k] << 16), second = (floats)(panel[k] & 0xffff0000u);
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) {
            low[r] += first * x[r * inputs + k];
            high[r] += second * x[r * inputs + k];
        }
    }
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        *(floats *)(out + r * outputs) = low[r] + *(const floats *)bias;
        *(floats *)(out + r * outputs + LANES) = high[r] + *(const floats *)(bias + LANES);
    }
}

#define TILE_OF(n) case n: if (n <= TILE) tile(n, x, panel, bias, out, inputs, outputs); break

static void strip(
    int64_t rows, const float *x, const words *panel, const float *bias, float *out, int64_t inputs,
    int64_t outputs)
{
    for (; rows > 0; rows -= TILE, x += TILE * inputs, out += TILE * outputs)
        switch (rows < TILE ? rows : TILE) {
            TILE_OF(1); TILE_OF(2); TILE_OF(3); TILE_OF(4); TILE_OF(5); TILE_OF(6);
            TILE_OF(7); TILE_OF(8); TILE_OF(9); TILE_OF(10); TILE_OF(11); TILE_OF(12);
        }
}

/* x is [rows][inputs], out is [rows][outputs], and outputs is a multiple of PANEL. */
void linear(
    const float *x, const words *weight, const float *bias, float *out, int64_t rows, int64_t inputs,
    int64_t outputs, int threads)
{
    int64_t block = BLOCK_BYTES / (4 * inputs) / TILE * TILE;
    if (block < 4 * TILE)
        block = 4 * TILE;
    int64_t panels = outputs / PANEL, blocks = (rows + block - 1) / block;
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (int64_t task = 0; task < blocks * panels; task++) {
        int64_t row = task / panels * block, panel = task % panels;
        strip(rows - row < block ? rows - row : block, x + row * inputs, weight + panel * inputs,
              bias + panel * PANEL, out + row * outputs + panel * PANEL, inputs, outputs);
    }
}
