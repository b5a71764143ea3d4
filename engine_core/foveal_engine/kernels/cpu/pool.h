/* The threads that help the calling one, on a machine that they share with other programs.
 *
 * There is no barrier. The caller opens a round of tasks, takes tasks itself until none is left, and then
 * waits only for those that a helper has begun. A helper that is not running takes none, so it is not missed.
 */
#pragma once
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "vectors.h"

#define MOST_THREADS 1024
#define TAKEN_PART 6 /* a thread takes one in so many of a run's tasks at once, since taking stalls its reads */
/* Times are in nanoseconds. */
#define SHORTEST_SPIN 300000   /* before it sleeps, a thread waits for two tasks' time, */
#define LONGEST_SPIN 4000000   /* within these bounds */
#define REVIEW 16000000        /* after being awake this long, a helper asks how much of it it ran; */
#define FIRST_REST 4000000     /* if under half, it stays away this long, */
#define LONGEST_REST 250000000 /* and four times as long each time in a row, up to this */
#define OWN_LINE __attribute__((aligned(128)))

/* `thread` is below the round's count of threads, and no two tasks run with the same one at once. */
typedef void task(const void *job, int64_t index, int thread);

static struct {
    struct OWN_LINE {
        atomic_uint number; /* odd while the round is open */
        atomic_uint has_sleepers, caller_sleeps;
        task *work;
        const void *job;
        int threads, processor;
        unsigned float_mode;
    } round;
    atomic_uint inside OWN_LINE; /* helpers in the round */
    /* Each thread starts on a run of neighbouring tasks, so that it reads the weights in order. */
    struct OWN_LINE { _Atomic int64_t next; int64_t end; } runs[MOST_THREADS];
    atomic_flag in_use OWN_LINE;
    int helpers;
} pool;

#ifdef INTRINSIC
INLINE void relax(void) { _mm_pause(); }
INLINE unsigned float_mode(void) { return _mm_getcsr() & ~0x3f; }
INLINE void set_float_mode(unsigned mode) { _mm_setcsr(mode); }
#else
INLINE void relax(void) {}
INLINE unsigned float_mode(void) { return 0; }
INLINE void set_float_mode(unsigned mode) {}
#endif

static int64_t time_on(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void futex(atomic_uint *word, int operation, unsigned value)
{
    syscall(SYS_futex, word, operation, value, NULL, NULL, 0);
}

/* Whether the word changed in time. The clock runs on while a thread is off its core, which ends the spin. */
static int spin_while(atomic_uint *word, unsigned value, int64_t task_time)
{
    int64_t spin = least(most(2 * task_time, SHORTEST_SPIN), LONGEST_SPIN);
    for (int64_t turn = 1, deadline = 0; *word == value; turn++, relax())
        if (turn % 64 == 0) {
            int64_t now = time_on(CLOCK_MONOTONIC);
            if (now > (deadline = deadline ? deadline : now + spin))
                return 0;
        }
    return 1;
}

/* Returns the mean time of those that it took. */
static int64_t take_tasks(int thread)
{
    task *work = pool.round.work;
    const void *job = pool.round.job;
    int64_t began = time_on(CLOCK_MONOTONIC), taken = 0;
    for (int turn = 0, threads = pool.round.threads; turn < threads; turn++) {
        __auto_type run = pool.runs + (thread + turn) % threads;
        for (int64_t left; (left = run->end - run->next) > 0;) {
            int64_t count = 1 + left / TAKEN_PART, index = atomic_fetch_add(&run->next, count);
            for (int64_t end = least(index + count, run->end); index < end; index++, taken++)
                work(job, index, thread);
        }
    }
    return (time_on(CLOCK_MONOTONIC) - began) / most(taken, 1);
}

/* The kernel often wakes a thread on its waker's core, even beside an idle one. */
static void leave_processor(int processor)
{
    cpu_set_t allowed, others;
    if (sched_getaffinity(0, sizeof allowed, &allowed))
        return;
    others = allowed;
    CPU_CLR(processor, &others);
    if (!sched_setaffinity(0, sizeof others, &others))
        sched_setaffinity(0, sizeof allowed, &allowed);
}

static int64_t join_round(int thread, unsigned number)
{
    int64_t task_time = 0;
    if (sched_getcpu() == pool.round.processor)
        leave_processor(pool.round.processor);
    pool.inside++;
    if (pool.round.number == number && thread < pool.round.threads && sched_getcpu() != pool.round.processor) {
        if (float_mode() != pool.round.float_mode)
            set_float_mode(pool.round.float_mode);
        task_time = take_tasks(thread);
    }
    if (--pool.inside == 0 && pool.round.caller_sleeps)
        futex(&pool.inside, FUTEX_WAKE_PRIVATE, 1);
    return task_time;
}

/* With under half a core, a helper is too often off it with a task begun, and holds up the caller. */
static void *help(void *argument)
{
    int64_t rest = FIRST_REST, awake = 0, since = time_on(CLOCK_MONOTONIC), ran = 0, task_time = 0;
    for (unsigned number = 0;;) {
        if (!spin_while(&pool.round.number, number, task_time)) {
            awake += time_on(CLOCK_MONOTONIC) - since;
            pool.round.has_sleepers = 1;
            if (pool.round.number == number)
                futex(&pool.round.has_sleepers, FUTEX_WAIT_PRIVATE, 1);
            since = time_on(CLOCK_MONOTONIC);
        }
        if ((number = pool.round.number) % 2)
            task_time = join_round((intptr_t)argument, number);
        int64_t whole = awake + time_on(CLOCK_MONOTONIC) - since, before = ran;
        if (whole < REVIEW)
            continue;
        ran = time_on(CLOCK_THREAD_CPUTIME_ID);
        int lacks_a_core = ran - before < whole / 2;
        if (lacks_a_core)
            nanosleep(&(struct timespec){0, rest}, NULL);
        rest = lacks_a_core ? least(4 * rest, LONGEST_REST) : FIRST_REST;
        awake = 0, since = time_on(CLOCK_MONOTONIC);
    }
    return NULL;
}

/* Run tasks 0 to `count` on up to `threads` threads, the calling one among them. */
static void share(int threads, task *work, const void *job, int64_t count)
{
    if (threads < 2 || count < 2 || atomic_flag_test_and_set(&pool.in_use)) {
        for (int64_t index = 0; index < count; index++)
            work(job, index, 0);
        return;
    }
    threads = least(threads, MOST_THREADS);
    /* A helper that cannot be made is one more that is not running. */
    for (pthread_t helper; pool.helpers < threads - 1;)
        pthread_create(&helper, NULL, help, (void *)(intptr_t)++pool.helpers);
    for (int thread = 0; thread < threads; thread++) {
        atomic_store_explicit(&pool.runs[thread].next, count * thread / threads, memory_order_relaxed);
        pool.runs[thread].end = count * (thread + 1) / threads;
    }
    pool.round.work = work, pool.round.job = job, pool.round.threads = threads;
    pool.round.processor = sched_getcpu(), pool.round.float_mode = float_mode();
    pool.round.number++;
    if (pool.round.has_sleepers && atomic_exchange(&pool.round.has_sleepers, 0))
        futex(&pool.round.has_sleepers, FUTEX_WAKE_PRIVATE, INT_MAX);
    int64_t task_time = take_tasks(0);
    pool.round.number++;
    for (unsigned inside; (inside = pool.inside);)
        if (!spin_while(&pool.inside, inside, task_time)) {
            pool.round.caller_sleeps = 1;
            futex(&pool.inside, FUTEX_WAIT_PRIVATE, inside);
            pool.round.caller_sleeps = 0;
        }
    atomic_flag_clear(&pool.in_use);
}
