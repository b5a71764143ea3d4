/* Arithmetic on vectors of LANES floats. The build gives LANES: 8 for AVX2, 16 for AVX-512.
 *
 * Each instruction has a plain twin, so either layout also builds and can be tested on any processor.
 */
#pragma once
#include <stdint.h>
#include <string.h>

#if defined __AVX512BW__ && LANES == 16
#define INTRINSIC(name) _mm512_##name
#elif defined __AVX2__ && LANES == 8
#define INTRINSIC(name) _mm256_##name
#endif
#ifdef INTRINSIC
#include <immintrin.h>
/* After a loop, this stops GCC from carrying a second copy of a sum through it, which would spill. */
#define PINNED(sum) __asm__("" : "+v"(sum))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#else /* the plain twins need to build quickly, and not to run so */
#define PINNED(sum)
#define INLINE static inline
#define UNROLLED
#endif

#define VECTOR(bytes) __attribute__((vector_size(bytes), aligned(2), may_alias))
#define LOG2_E 1.44269504f
#define ROUNDER 12582912.0f /* adding 1.5 * 2^23 leaves a float's nearest integer in its low bits */

typedef float floats VECTOR(4 * LANES);
typedef int32_t ints VECTOR(4 * LANES);
typedef uint32_t words VECTOR(4 * LANES);
typedef uint16_t halves VECTOR(2 * LANES);
typedef float quad VECTOR(16);
typedef union { floats all; quad quads[LANES / 4]; } quartered;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats magnitude(floats v) { return (floats)((words)v & 0x7fffffff); }
INLINE floats choose(ints mask, floats yes, floats no)
{
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

/* a * b + c. It is spelled out so that every shape of loop rounds alike. */
INLINE floats fused(floats a, floats b, floats c)
{
#ifdef INTRINSIC
    return INTRINSIC(fmadd_ps)(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE floats shuffled(floats v, ints from)
{
#if defined INTRINSIC && LANES == 16
    return _mm512_permutexvar_ps((__m512i)from, v);
#elif defined INTRINSIC
    return _mm256_permutevar8x32_ps(v, (__m256i)from);
#else
    floats taken;
    for (int l = 0; l < LANES; l++)
        taken[l] = v[from[l]];
    return taken;
#endif
}

/* A NaN in b comes through. */
INLINE floats larger(floats a, floats b)
{
#ifdef INTRINSIC
    return INTRINSIC(max_ps)(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE float sum_of(floats v)
{
    quartered split = {v};
    quad sum = split.quads[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++)
        sum += split.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float largest_of(floats v)
{
#if defined INTRINSIC && LANES == 16
    return _mm512_reduce_max_ps(v);
#else
    float top = v[0];
    UNROLLED for (int i = 1; i < LANES; i++)
        top = top > v[i] ? top : v[i];
    return top;
#endif
}

INLINE void prefetch(const void *from, int64_t bytes)
{
    for (int64_t line = 0; line < bytes; line += 64)
        __builtin_prefetch((const char *)from + line, 0, 2);
}

/* The first `count` floats, then zeros. `count` may be any number. */
INLINE floats load(const float *from, int64_t count)
{
    if (__builtin_expect(count >= LANES, 1))
        return *(const floats *)from;
    floats v = {0};
    memcpy(&v, from, 4 * most(count, 0));
    return v;
}

INLINE void store(float *to, floats v, int64_t count)
{
    if (__builtin_expect(count >= LANES, 1))
        *(floats *)to = v;
    else
        memcpy(to, &(floats[]){v}, 4 * most(count, 0));
}

/* Store past the caches, which spares reading the line first. Other threads see it after `end_streams`. */
INLINE void stream(float *to, floats v)
{
#ifdef INTRINSIC
    if ((uintptr_t)to % sizeof v == 0)
        INTRINSIC(stream_ps)(to, v);
    else
#endif
        *(floats *)to = v;
}

INLINE void end_streams(void)
{
#ifdef INTRINSIC
    _mm_sfence();
#endif
}

/* The nearest bfloat16, in the high half of each word. The low half is left over. */
INLINE words rounded(floats v) { return (words)v + 0x7fff + ((words)v >> 16 & 1); }
INLINE floats low_half(words w) { return (floats)(w << 16); }
INLINE floats high_half(words w) { return (floats)(w & 0xffff0000u); }

INLINE words paired(floats low, floats high)
{
#if defined __AVX512BF16__ && LANES == 16
    const words by_turns = 0x100000 + 0x10001 * (words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (words)_mm512_permutexvar_epi16((__m512i)by_turns, (__m512i)_mm512_cvtne2ps_pbh(high, low));
#else
    return rounded(low) >> 16 | (rounded(high) & 0xffff0000u);
#endif
}

/* 2^f for f within a half of zero: to two roundings, or if `is_rough` to 1 in 9,000. */
INLINE floats power_of_fraction(floats f, int is_rough)
{
    if (is_rough)
        return ((0.0550089f * f + 0.2422110f) * f + 0.6932829f) * f + 1;
    floats series = (0.00132647271f * f + 0.00967151265f) * f + 0.0555073374f;
    return ((series * f + 0.240222421f) * f + 0.693146978f) * f + 1;
}

/* 2^x, for x up to 127. A result that would be subnormal may be zero. */
INLINE floats power_of(floats x, int is_rough)
{
#if defined INTRINSIC && LANES == 16
    floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(power_of_fraction(f, is_rough), x - f);
#else
    x = larger(splat(-127), x);
    floats shifted = x + ROUNDER;
    return power_of_fraction(x - (shifted - ROUNDER), is_rough) * (floats)(((words)shifted + 127) << 23);
#endif
}

INLINE floats power_of_two(floats x) { return power_of(x, 0); }
INLINE floats rough_power_of_two(floats x) { return power_of(x, 1); } /* for a result that keeps 8 bits */

INLINE floats times_sigmoid(floats x, floats of)
{
    return x / (1 + power_of_two(larger(splat(-80), of) * -LOG2_E));
}

/* The tanh form, since 1 + tanh(u) = 2 sigmoid(2u). */
INLINE floats gelu(floats x) { return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x)); }

/* The form with erf. The normal distribution's tail is from Abramowitz and Stegun, 26.2.17, within 1e-7. */
INLINE floats exact_gelu(floats x)
{
    floats size = magnitude(x), t = 1 / (1 + 0.2316419f * size);
    floats series = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f;
    floats tail = 0.39894228f * power_of_two(x * x * (-0.5f * LOG2_E)) * series * t;
    return larger(splat(0), x) - size * tail;
}

/* Clip to between bounds[0] and bounds[1]. A NaN comes through. */
INLINE floats within(floats x, const float *bounds)
{
    return -larger(splat(-bounds[1]), -larger(splat(bounds[0]), x));
}
