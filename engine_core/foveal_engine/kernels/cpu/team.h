/* How threads share a call's rows and its scratch memory. */
#pragma once
#include <stdlib.h>
#include <sys/mman.h>

#include "pool.h"
#include "tile.h"

#define HUGE_PAGE (2 << 20)
#define BLOCK_ROWS 48 /* rows that stay in a core's own cache while the weights stream past */
#define FEW_ROWS 36   /* below this many for each thread, reading the weights costs more than using them */

/* At least `count` floats, kept for the calling thread's next call. NULL if memory has run out. */
static float *scratch_of(int64_t count)
{
    static __thread float *memory;
    static __thread int64_t size;
    if (count > size || !memory) {
        free(memory);
        size = pieces(count + count / 4 + 1, HUGE_PAGE / 4) * (HUGE_PAGE / 4);
        if ((memory = aligned_alloc(HUGE_PAGE, 4 * size)))
            madvise(memory, 4 * size, MADV_HUGEPAGE);
    }
    return memory;
}

typedef void stage(const void *job, int threads, int64_t first, int64_t rows, float *scratch);

typedef struct {
    stage *work;
    const void *job;
    int64_t rows, blocks;
    float *scratch;
    int64_t each;
} row_blocks;

static void run_block(const void *job, int64_t block, int thread)
{
    const row_blocks *b = job;
    int64_t tiles = pieces(b->rows, TILE), first = tiles * block / b->blocks * TILE;
    int64_t end = least(tiles * (block + 1) / b->blocks * TILE, b->rows);
    b->work(b->job, 1, first, end - first, b->scratch + thread * b->each);
}

/* Many rows go to single threads in blocks, and few to all threads together.
 * `scratch` has `each` floats for each thread.
 */
static void over_rows(int threads, stage *work, const void *job, int64_t rows, float *scratch, int64_t each)
{
    int64_t blocks = pieces(rows, threads * BLOCK_ROWS) * threads;
    if (rows < threads * FEW_ROWS)
        work(job, threads, 0, rows, scratch);
    else
        share(threads, run_block, &(row_blocks){work, job, rows, blocks, scratch, each}, blocks);
}

/* A softmax makes many subnormal numbers, each of which costs some processors a hundred cycles. */
#define WITHOUT_SUBNORMALS \
    for (unsigned before = float_mode(), once = (set_float_mode(before | 0x8040), 1); once; \
         set_float_mode(before), once = 0)
