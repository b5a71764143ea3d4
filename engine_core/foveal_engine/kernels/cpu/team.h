/* How threads share a call's rows and its scratch memory. */
#pragma once
#include <omp.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "tile.h"

#define HUGE_PAGE (2 << 20)
#define BLOCK_ROWS 48 /* rows that stay in a core's own cache while the weights stream past */
#define FEW_ROWS 36   /* below this many for each thread, reading the weights costs more than using them */

/* The threads that work on the same rows. */
typedef struct { int id, size; } team;
typedef struct { int64_t first, end; } range;

INLINE range share_of(team t, int64_t count)
{
    return (range){count * t.id / t.size, count * (t.id + 1) / t.size};
}

INLINE void meet(team t)
{
    if (t.size > 1) {
#pragma omp barrier
    }
}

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

typedef void stage(const void *job, team t, int64_t first, int64_t rows, float *scratch);

/* Every thread calls this. Many rows go to single threads in blocks, and few to all threads together.
 * `scratch` has `each` floats for each thread.
 */
static void over_rows(stage *work, const void *job, int64_t rows, float *scratch, int64_t each)
{
    team all = {omp_get_thread_num(), omp_get_num_threads()};
    if (rows < all.size * FEW_ROWS) {
        work(job, all, 0, rows, scratch);
        return;
    }
    int64_t tiles = pieces(rows, TILE), blocks = pieces(rows, all.size * BLOCK_ROWS) * all.size;
#pragma omp for schedule(dynamic)
    for (int64_t block = 0; block < blocks; block++) {
        int64_t first = tiles * block / blocks * TILE, end = least(tiles * (block + 1) / blocks * TILE, rows);
        work(job, (team){0, 1}, first, end - first, scratch + all.id * each);
    }
}

/* A softmax makes many subnormal numbers, each of which costs some processors a hundred cycles. */
#ifdef INTRINSIC
#define WITHOUT_SUBNORMALS \
    for (unsigned before = _mm_getcsr(), once = (_mm_setcsr(before | 0x8040), 1); once; \
         _mm_setcsr(before), once = 0)
#else
#define WITHOUT_SUBNORMALS
#endif
