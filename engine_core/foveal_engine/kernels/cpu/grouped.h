/* Products with weights that are kept as small codes, with a scale for each group of inputs.
 *
 * A weight is scale * (code - zero) - minimum. A lane is an output, as in tile.h. The codes of a CHUNK of
 * inputs are unpacked once and stay in registers while all the rows pass, so few rows and many take the same
 * code, and a sum has one order. kernels/grouped.py describes an output's arrays. Here they lie in panels:
 *
 *   codes    [panels][chunks][bits][PANEL] words, or [panels][inputs][PANEL] for floating-point codes
 *   factors  [panels][spans][1 + has_minimums][PANEL]
 *   steps    [panels][groups][1 + has_minimums][PANEL]
 *   rows     [chunks][rows][row_words]
 */
#pragma once
#include "tile.h"

#define CHUNK 32
#define TOGETHER 4 /* rows whose sums are taken in turns */
#define AHEAD_BYTES 4096 /* how far ahead the weight is fetched */

enum coding { INTEGERS, LEVELS, E4M3, FLOAT16 };

typedef struct {
    const void *factors;  /* float16, or float32 if `is_wide` */
    const int8_t *steps;  /* if not NULL, a group's scale and minimum are these times its span's factors */
    const int32_t *order; /* if not NULL, the input that each stored one stands for */
    int64_t coding, bits, group, span, zero, has_minimums, is_wide;
    int64_t row_bits; /* rows are rounded to 8 or 16 bits, with a scale for each chunk, or stay at 32 */
} grouping;

typedef uint8_t octets VECTOR(4 * LANES);
typedef int16_t shorts VECTOR(4 * LANES);
typedef uint16_t unsigned_shorts VECTOR(4 * LANES);

/* What follows a rounded row's values. */
typedef struct __attribute__((may_alias)) {
    float scale, sums[2], spare; /* the sums of its groups, as they were rounded */
} row_facts;

INLINE int row_words(int row_bits) { return row_bits + (row_bits < 32 ? sizeof(row_facts) / 4 : 0); }

INLINE floats from_float16(halves h)
{
#if defined INTRINSIC && LANES == 16
    return _mm512_cvtph_ps((__m256i)h);
#elif defined INTRINSIC
    return _mm256_cvtph_ps((__m128i)h);
#else
    words wide = __builtin_convertvector(h, words), size = wide & 0x7fff;
    floats small = __builtin_convertvector((ints)size, floats) * 0x1p-24f;
    return (floats)((words)choose(size < 0x400, small, (floats)((size << 13) + (112 << 23))) | wide >> 15 << 31);
#endif
}

/* A byte of E4M3, moved into a float16, is 256 times too small. */
INLINE floats from_e4m3(const int8_t *from)
{
    halves wide;
#if defined INTRINSIC && LANES == 16
    wide = (halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from));
#elif defined INTRINSIC
    wide = (halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)from));
#else
    for (int l = 0; l < LANES; l++)
        wide[l] = from[l];
#endif
    return from_float16(wide << 7 & 0xbf80);
}

INLINE floats from_bytes(const int8_t *from)
{
    ints wide;
#if defined INTRINSIC && LANES == 16
    wide = (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
#elif defined INTRINSIC
    wide = (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
#else
    for (int l = 0; l < LANES; l++)
        wide[l] = from[l];
#endif
    return __builtin_convertvector(wide, floats);
}

/* The sixteen levels of IQ4, plus 128. */
INLINE words levels_of(words codes)
{
#define SIXTEEN 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241
    static const uint8_t levels[64] = {SIXTEEN, SIXTEEN, SIXTEEN, SIXTEEN};
#ifdef INTRINSIC
    typedef long long whole VECTOR(4 * LANES);
    return (words)INTRINSIC(shuffle_epi8)(*(const whole *)levels, (whole)codes);
#else
    octets found = (octets)codes;
    for (int i = 0; i < 4 * LANES; i++)
        found[i] = levels[found[i]];
    return (words)found;
#endif
}

/* The codes of inputs 4 * step to 4 * step + 3, as the bytes of each lane. `codes` has a stride of two. */
INLINE words codes_at(int coding, int bits, const words *codes, int step)
{
    if (bits == 8)
        return codes[2 * step];
    words low = codes[2 * (step % 4)] >> step / 4 * 4 & 0x0f0f0f0f;
    if (bits == 4)
        return coding == LEVELS ? levels_of(low) : low;
    words high = bits == 5 ? codes[8] : codes[8 + 2 * (step / 4)];
    int at = bits == 5 ? step : 2 * (step % 4);
    return low | ((at < 4 ? high << (4 - at) : high >> (at - 4)) & (bits == 5 ? 0x10101010 : 0x30303030));
}

INLINE ints add_shorts(ints sum, words a, words b)
{
#if defined __AVX512VNNI__ && LANES == 16
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif defined INTRINSIC
    typedef long long whole VECTOR(4 * LANES);
    sum += (ints)INTRINSIC(madd_epi16)((whole)a, (whole)b);
    PINNED(sum);
    return sum;
#else
    return sum + ((ints)a >> 16) * ((ints)b >> 16) + ((ints)(a << 16) >> 16) * ((ints)(b << 16) >> 16);
#endif
}

/* Adds up products of codes and rows. Without VNNI, bytes are first added in 16 bits, while those cannot overflow. */
typedef struct { ints whole; shorts part; } tally;

INLINE void add_step(int row_bits, int bits, tally *t, words codes, word x, int step, int count)
{
    if (row_bits == 16) {
        t->whole = add_shorts(t->whole, codes, x + (words){0});
        return;
    }
#if defined INTRINSIC && !(defined __AVX512VNNI__ && LANES == 16)
    typedef long long whole VECTOR(4 * LANES);
    int run = least(count, 128 >> bits);
    shorts twos = (shorts)INTRINSIC(maddubs_epi16)((whole)codes, (whole)(x + (words){0}));
    if (step % run)
        __asm__ volatile("vpaddw %1, %0, %0" : "+v"(t->part) : "v"(twos)); /* keeps the rows' steps in turns */
    else
        t->part = twos;
    if (step % run == run - 1)
        t->whole += (ints)INTRINSIC(madd_epi16)((whole)t->part, (whole)(1 + (shorts){0}));
#else
    t->whole = add_bytes(t->whole, codes, x + (words){0});
#endif
}

/* Round one chunk of a row. At 16 bits a word takes inputs 0 and 2 of each four, and the next 1 and 3. */
INLINE void round_chunk(int row_bits, int group, const float *from, int64_t count, word *to)
{
    typedef int8_t narrow __attribute__((vector_size(LANES), aligned(1), may_alias));
    typedef uint64_t fours VECTOR(2 * LANES);
    floats values[CHUNK / LANES], top = {0}, sums[2] = {0};
    UNROLLED for (int i = 0; i < CHUNK / LANES; i++) {
        values[i] = load(from + i * LANES, count - i * LANES);
        top = larger(top, magnitude(values[i]));
    }
    float scale = largest_of(top) / (row_bits == 8 ? 127 : 32767), inverse = scale > 1e-30f ? 1 / scale : 0;
    UNROLLED for (int i = 0; i < CHUNK / LANES; i++) {
        floats shifted = values[i] * inverse + ROUNDER;
        sums[i * LANES / group] += shifted - ROUNDER; /* an integer cannot hold a NaN, so the sum does */
        halves low = __builtin_convertvector((words)shifted, halves);
        fours f = (fours)low;
        if (row_bits == 8)
            ((narrow *)to)[i] = __builtin_convertvector(low, narrow);
        else
            ((fours *)to)[i] = (f & 0xffff00000000ffff) | (f >> 16 & 0xffff0000) | (f << 16 & 0xffff00000000);
    }
    *(row_facts *)(to + row_bits) =
        (row_facts){scale, {scale * sum_of(sums[0]), group < CHUNK ? scale * sum_of(sums[1]) : 0}};
}

/* Write `count` floats as row `row` of `rows`. */
static void pack_grouped_row(const grouping *g, const float *from, int64_t count, word *to, int64_t rows, int64_t row)
{
    float ordered[g->order ? count : 1];
    for (int64_t i = 0; g->order && i < count; i++)
        ordered[i] = from[g->order[i]];
    from = g->order ? ordered : from;
    int size = row_words(g->row_bits);
    for (to += row * size; count > 0; count -= CHUNK, from += CHUNK, to += rows * size)
        if (g->row_bits == 32)
            UNROLLED for (int i = 0; i < CHUNK; i += LANES)
                *(floats *)(to + i) = load(from + i, count - i);
        else if (g->row_bits == 8 && g->group == CHUNK)
            round_chunk(8, CHUNK, from, count, to);
        else if (g->row_bits == 8)
            round_chunk(8, CHUNK / 2, from, count, to);
        else if (g->group == CHUNK)
            round_chunk(16, CHUNK, from, count, to);
        else
            round_chunk(16, CHUNK / 2, from, count, to);
}

/* Walks one panel's scales and minimums, a group at a time. */
typedef struct {
    const char *factors;
    const int8_t *steps;
    int64_t left; /* inputs of the span */
    floats of_span[2][2];
} scaler;

INLINE scaler scaler_at(const grouping *g, int64_t panel, int64_t chunks)
{
    int64_t each = (1 + g->has_minimums) * PANEL, inputs = chunks * CHUNK;
    return (scaler){(const char *)g->factors + panel * pieces(inputs, g->span) * each * (2 << g->is_wide),
                    g->steps ? g->steps + panel * (inputs / g->group) * each : NULL};
}

INLINE void next_group(const grouping *g, int group, scaler *s, floats scales[2], floats minimums[2])
{
    if (s->left <= 0) {
        UNROLLED for (int i = 0; i < 4; i++)
            if (i < 2 || g->has_minimums) {
                __builtin_prefetch(s->factors + AHEAD_BYTES / 8);
                s->of_span[i / 2][i % 2] =
                    g->is_wide ? *(const floats *)s->factors : from_float16(*(const halves *)s->factors);
                s->factors += LANES * (2 << g->is_wide);
            }
        s->left = g->span;
    }
    s->left -= group;
    UNROLLED for (int half = 0; half < 2; half++) {
        scales[half] = s->of_span[0][half];
        if (s->steps)
            scales[half] *= from_bytes(s->steps + half * LANES);
        if (!g->has_minimums)
            minimums[half] = scales[half] * (float)g->zero;
        else
            minimums[half] = s->of_span[1][half] * (s->steps ? from_bytes(s->steps + PANEL + half * LANES) : splat(1));
    }
    if (s->steps)
        __builtin_prefetch(s->steps + AHEAD_BYTES / 4), s->steps += PANEL << g->has_minimums;
}

INLINE void look_ahead(const void *codes, int64_t bytes)
{
    UNROLLED for (int line = 0; line < bytes; line += 64)
        __builtin_prefetch((const char *)codes + AHEAD_BYTES + line);
}

/* Some of a call's rows. `stride` is the words from one chunk of a row to the next. */
typedef struct { const word *x; int64_t count, stride; } packed_rows;

/* The constants that a product is compiled for. */
typedef struct { int row_bits, coding, bits, group; } layout;

/* The codes that meet word `step` of a row. */
INLINE words unpacked_at(layout l, const words *codes, int step)
{
    if (l.row_bits == 8)
        return codes_at(l.coding, l.bits, codes, step);
    words four = codes_at(l.coding, l.bits, codes, step / 2);
    return step % 2 ? (words)((unsigned_shorts)four >> 8) : (words)(four & 0x00ff00ff);
}

typedef struct { floats scales[2][2], minimums[2][2]; } chunk_scaling; /* by group, and by half of the panel */

/* sums += one chunk of a few rows, for `across` halves of the panel from `first` on. A sum is a long chain, so
 * several go in turns. Without `unpacked`, each word of codes is unpacked as it is used.
 */
INLINE void add_chunk(
    layout l, int height, int first, int across, const words *codes, const words unpacked[][16],
    const chunk_scaling *s, const word *x, floats sums[][2])
{
    const int groups = CHUNK / l.group, count = l.row_bits / groups, size = row_words(l.row_bits);
    floats totals[TOGETHER][2];
    UNROLLED for (int i = 0; i < groups; i++) {
        tally tallies[TOGETHER][2] = {0};
        UNROLLED for (int step = 0, at = i * count; step < count; step++, at++)
            UNROLLED for (int r = 0; r < height; r++)
                UNROLLED for (int half = first; half < first + across; half++)
                    add_step(l.row_bits, l.bits, &tallies[r][half],
                             unpacked ? unpacked[half][at] : unpacked_at(l, codes + half, at), x[r * size + at],
                             step, count);
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int half = first; half < first + across; half++) {
                floats sum = __builtin_convertvector(tallies[r][half].whole, floats);
                floats scale = s->scales[i][half];
                totals[r][half] = i ? fused(sum, scale, totals[r][half]) : (floats)(sum * scale);
            }
    }
    UNROLLED for (int r = 0; r < height; r++) {
        const row_facts facts = *(const row_facts *)(x + r * size + l.row_bits);
        UNROLLED for (int half = first; half < first + across; half++) {
            floats sum = sums[r][half];
            UNROLLED for (int i = 0; i < groups; i++)
                sum = fused(-s->minimums[i][half], splat(facts.sums[i]), sum);
            sums[r][half] = fused(totals[r][half], splat(facts.scale), sum);
        }
    }
}

/* sums += rows by a panel of integer codes. `l` and `is_one_row` must be constants. */
INLINE void multiply_integers(
    layout l, int is_one_row, const grouping *given, const words *codes, int64_t panel, int64_t chunks,
    packed_rows rows, floats sums[][2])
{
    const grouping g = *given;
    const int across = LANES == 16 && l.row_bits == 8 ? 2 : 1; /* halves of the panel that fit in the registers */
    const int size = row_words(l.row_bits);
    floats lone[1][2] = {0};
    scaler s = scaler_at(&g, panel, chunks);
    for (codes += panel * chunks * 2 * l.bits; chunks > 0; chunks--, codes += 2 * l.bits, rows.x += rows.stride) {
        chunk_scaling scaling;
        UNROLLED for (int i = 0; i < CHUNK / l.group; i++)
            next_group(&g, l.group, &s, scaling.scales[i], scaling.minimums[i]);
        look_ahead(codes, 2 * l.bits * sizeof *codes);
        if (is_one_row) {
            add_chunk(l, 1, 0, 2, codes, NULL, &scaling, rows.x, lone);
            continue;
        }
        UNROLLED for (int first = 0; first < 2; first += across) {
            words unpacked[2][16];
            UNROLLED for (int half = first; half < first + across; half++)
                UNROLLED for (int step = 0; step < l.row_bits; step++)
                    unpacked[half][step] = unpacked_at(l, codes + half, step);
            int64_t r = 0;
            for (; r + TOGETHER <= rows.count; r += TOGETHER)
                add_chunk(l, TOGETHER, first, across, NULL, unpacked, &scaling, rows.x + r * size, sums + r);
            for (; r < rows.count; r++)
                add_chunk(l, 1, first, across, NULL, unpacked, &scaling, rows.x + r * size, sums + r);
        }
    }
    if (is_one_row)
        sums[0][0] = lone[0][0], sums[0][1] = lone[0][1];
}

/* The same for floating-point codes, eight inputs at a time. `bits` must be a constant. */
INLINE void multiply_floats(
    int bits, const grouping *given, const words *weight, int64_t panel, int64_t chunks, packed_rows rows,
    floats sums[][2])
{
    const grouping g = *given;
    const int across = LANES / 8, size = LANES * bits / 8;
    const int8_t *codes = (const int8_t *)weight + panel * chunks * CHUNK * 2 * size;
    scaler s = scaler_at(&g, panel, chunks);
    for (; chunks > 0; chunks--, rows.x += rows.stride) {
        floats scales[2], minimums[2];
        next_group(&g, CHUNK, &s, scales, minimums);
        for (int start = 0; start < CHUNK; start += 8, codes += 16 * size) {
            look_ahead(codes, 16 * size);
            UNROLLED for (int first = 0; first < 2; first += across) {
                floats unpacked[2][8], factors[2];
                UNROLLED for (int half = first; half < first + across; half++) {
                    factors[half] = scales[half] * (bits == 8 ? 256.0f : 1.0f);
                    UNROLLED for (int i = 0; i < 8; i++) {
                        const int8_t *at = codes + (2 * i + half) * size;
                        unpacked[half][i] = bits == 8 ? from_e4m3(at) : from_float16(*(const halves *)at);
                    }
                }
                const float *x = (const float *)rows.x + start;
                for (int64_t r = 0; r < rows.count; r++, x += CHUNK) {
                    floats totals[2];
                    UNROLLED for (int half = first; half < first + across; half++) {
                        totals[half] = unpacked[half][0] * x[0];
                        UNROLLED for (int i = 1; i < 8; i++)
                            totals[half] += unpacked[half][i] * x[i];
                    }
                    UNROLLED for (int half = first; half < first + across; half++)
                        sums[r][half] += totals[half] * factors[half];
                }
            }
        }
    }
}

#define FOR_LAYOUT(ROW_BITS, CODING, BITS, GROUP) \
    if (g->row_bits == ROW_BITS && g->coding == CODING && g->bits == BITS && g->group == GROUP) { \
        const layout l = {ROW_BITS, CODING, BITS, GROUP}; \
        if (rows.count == 1) \
            multiply_integers(l, 1, g, codes, panel, chunks, rows, sums); \
        else \
            multiply_integers(l, 0, g, codes, panel, chunks, rows, sums); \
    }

/* sums = rows by a panel. kernels/packing.py lists the same layouts. */
static void multiply_grouped(
    const grouping *g, const words *codes, int64_t panel, int64_t chunks, packed_rows rows, floats sums[][2])
{
    memset(sums, 0, rows.count * sizeof *sums);
    FOR_LAYOUT(8, INTEGERS, 4, 32) FOR_LAYOUT(8, INTEGERS, 5, 32) FOR_LAYOUT(8, INTEGERS, 6, 32)
    FOR_LAYOUT(8, INTEGERS, 4, 16) FOR_LAYOUT(8, INTEGERS, 6, 16)
    FOR_LAYOUT(16, INTEGERS, 4, 32) FOR_LAYOUT(16, INTEGERS, 5, 32) FOR_LAYOUT(16, INTEGERS, 8, 32)
    FOR_LAYOUT(16, INTEGERS, 8, 16) FOR_LAYOUT(16, LEVELS, 4, 32)
    if (g->coding == E4M3)
        multiply_floats(8, g, codes, panel, chunks, rows, sums);
    if (g->coding == FLOAT16)
        multiply_floats(16, g, codes, panel, chunks, rows, sums);
}
