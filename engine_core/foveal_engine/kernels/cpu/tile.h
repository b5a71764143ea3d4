/* The innermost product: a tile of rows by a panel of 2 * LANES columns, with its sums in registers.
 *
 * Both sides are packed in words of 32 bits, and a step multiplies one word of each row by one word of
 * each column. Inputs come in chunks of STEPS words. Word s of a chunk holds its inputs s, STEPS + s and
 * so on, from the low bits up, so packing needs no shuffle. The last chunk is filled with zeros.
 *
 *   a tile   [chunks][rows][STEPS], and for BYTES a `group` for each row after each chunk
 *   a panel  [chunks][STEPS][2 * LANES]; for WIDENED [chunks][STEPS][LANES], whose bfloat16 come by turns
 *            from the first LANES columns and from the others: four at a time in 8 lanes, and one in 16
 *
 * Each sum is taken in one order whatever the number of rows, so batching never changes it.
 */
#pragma once
#include "vectors.h"

#define STEPS 16
#define PANEL (2 * LANES)
#define TILE (LANES == 16 ? 12 : 6) /* the most rows whose sums fit in the registers */
#define BYTE_ROWS 6                 /* the same, where a row has sums in integers and in floats */

enum format {
    WIDENED, /* float32 rows by bfloat16 columns, which widen exactly */
    PAIRS,   /* bfloat16 by bfloat16 */
    BYTES,   /* signed bytes by bytes that are stored 128 too high */
    FLOATS,  /* float32 by float32 */
    GROUPED, /* see grouped.h */
};

enum order { BY_ROWS, BY_STEPS }; /* a tile's chunk is [rows][STEPS], or [STEPS][rows] */

/* Without VNNI two products are first added in 16 bits, which leaves the rows only 7. */
#if defined INTRINSIC && !defined __AVX512VNNI__
#define BYTE_RANGE 63
#else
#define BYTE_RANGE 127
#endif

typedef uint32_t word __attribute__((may_alias));
typedef struct __attribute__((may_alias)) {
    float scale;
    int32_t offset; /* takes the columns' 128 out of the sum */
} group;

INLINE int inputs_in_word(int format) { return format == BYTES ? 4 : format == PAIRS ? 2 : 1; }
INLINE int64_t chunks_for(int format, int64_t count) { return pieces(count, STEPS * inputs_in_word(format)); }
INLINE int chunk_words(int format, int height) { return height * (STEPS + (format == BYTES ? 2 : 0)); }
INLINE int64_t first_in_pair(int64_t step) { return step + (step & -STEPS); } /* the other is STEPS later */
INLINE int step_vectors(int format) { return format == WIDENED ? 1 : 2; }

/* One half of a WIDENED panel's columns. On AVX2 a shuffle costs the multipliers less than a mask does. */
INLINE words widened(words step, int half)
{
#if LANES == 16
    return (words)(half ? high_half(step) : low_half(step));
#elif defined INTRINSIC
    __m256i zeros = {0}, both = (__m256i)step;
    return (words)(half ? _mm256_unpackhi_epi16(zeros, both) : _mm256_unpacklo_epi16(zeros, both));
#else
    words wide;
    UNROLLED for (int l = 0; l < LANES; l++)
        wide[l] = step[l / 4 * 4 + 2 * half + l % 4 / 2] >> l % 2 * 16 << 16;
    return wide;
#endif
}

/* The three sums are in assembly because GCC copies and spills registers around their intrinsics. */
INLINE floats add_floats(floats sum, words a, words b)
{
#ifdef INTRINSIC
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + (floats)a * (floats)b;
#endif
}

INLINE floats add_pairs(floats sum, words a, words b)
{
#if defined __AVX512BF16__ && LANES == 16
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + high_half(a) * high_half(b) + low_half(a) * low_half(b);
#endif
}

INLINE floats add_words(int format, floats sum, words a, words b)
{
    return format == PAIRS ? add_pairs(sum, a, b) : add_floats(sum, a, b);
}

INLINE ints add_bytes(ints sum, words columns, words row)
{
#if defined __AVX512VNNI__ && LANES == 16
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(columns), "v"(row)); /* keeps the rows in turns */
#elif defined INTRINSIC
    static const int16_t ones[2 * LANES] = {[0 ... 2 * LANES - 1] = 1};
    ints twos;
    __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(twos) : "v"(columns), "v"(row), "m"(ones));
#else
    for (int shift = 0; shift < 32; shift += 8)
        sum += (ints)(columns >> shift & 255) * ((ints)(row << (24 - shift)) >> 24);
#endif
    return sum;
}

/* Multiply a chunk of bytes' 64 values by Hadamard's matrix, which lengthens it 8 times. */
INLINE void rotate_chunk(floats values[4 * STEPS / LANES])
{
    ints lane;
    UNROLLED for (int l = 0; l < LANES; l++)
        lane[l] = l;
    UNROLLED for (int apart = 1; apart < LANES; apart *= 2) {
        floats sign = choose((lane & apart) == 0, splat(1), splat(-1));
        UNROLLED for (int i = 0; i < 4 * STEPS / LANES; i++)
            values[i] = fused(values[i], sign, shuffled(values[i], lane ^ apart));
    }
    UNROLLED for (int apart = 1; apart < 4 * STEPS / LANES; apart *= 2)
        UNROLLED for (int i = 0; i < 4 * STEPS / LANES; i++)
            if (!(i & apart)) {
                floats first = values[i], second = values[i + apart];
                values[i] = first + second, values[i + apart] = first - second;
            }
}

/* Write one chunk as bytes, with a scale of its own. What they miss is left in `values`. */
INLINE group round_to_bytes(floats values[4 * STEPS / LANES], word *to)
{
    floats top = {0}, poison = {0}, sum = {0};
    UNROLLED for (int i = 0; i < 4 * STEPS / LANES; i++) {
        top = larger(top, magnitude(values[i]));
        poison += values[i] * 0; /* a byte cannot hold a NaN, so the scale does */
    }
    float scale = largest_of(top) / BYTE_RANGE, inverse = scale > 1e-30f ? 1 / scale : 0;
    UNROLLED for (int v = 0; v < STEPS / LANES; v++) {
        words bytes = {0};
        UNROLLED for (int part = 0; part < 4; part++) {
            floats *value = values + part * STEPS / LANES + v, shifted = *value * inverse + ROUNDER;
            bytes |= ((words)shifted & 255) << 8 * part;
            sum += shifted - ROUNDER;
            *value = fused(ROUNDER - shifted, splat(scale), *value);
        }
        *(words *)(to + v * LANES) = bytes;
    }
    float total = sum_of(sum + poison);
    return total == total ? (group){scale, -128 * (int32_t)total} : (group){total, 0};
}

/* Write `count` floats as bytes, in row `row` of a tile of `height` rows. With 2 `terms`, the next row takes
 * what those miss. A chunk is rotated first, as the weights were, so that an outlier is spread over it and no
 * longer sets its scale.
 */
INLINE void pack_bytes(const float *from, int64_t count, word *tile, int height, int row, int terms)
{
    for (; count > 0; count -= 4 * STEPS, from += 4 * STEPS, tile += chunk_words(BYTES, height)) {
        floats values[4 * STEPS / LANES];
        UNROLLED for (int i = 0; i < 4 * STEPS / LANES; i++)
            values[i] = load(from + i * LANES, count - i * LANES);
        rotate_chunk(values);
        UNROLLED for (int r = row, term = 0; term < terms; r++, term++) {
            group rounding = round_to_bytes(values, tile + r * STEPS);
            ((group *)(tile + height * STEPS))[r] = (group){rounding.scale / 8, rounding.offset};
        }
    }
}

/* The same for the other formats. */
INLINE void pack_row(int format, const float *from, int64_t count, word *tile, int height, int row)
{
    for (int inputs = STEPS * inputs_in_word(format); count > 0; count -= inputs, from += inputs) {
        UNROLLED for (int i = 0; i < STEPS; i += LANES) {
            floats first = load(from + i, count - i);
            *(words *)(tile + row * STEPS + i) =
                format == PAIRS ? paired(first, load(from + STEPS + i, count - STEPS - i)) : (words)first;
        }
        tile += chunk_words(format, height);
    }
}

/* Memory to ask for while a tile is multiplied: `pace` bytes further at each step. */
typedef struct { const char *next; int64_t pace; } lookahead;

INLINE void look(int format, lookahead *ahead)
{
    if (__builtin_constant_p(ahead->pace) && !ahead->pace)
        return;
    UNROLLED for (int line = 0; line < 4 * LANES * step_vectors(format); line += 64)
        __builtin_prefetch(ahead->next + line);
    ahead->next += ahead->pace;
}

/* The sums of one chunk of bytes, before any scale. `groups` are those of the same rows. */
INLINE void multiply_chunk(
    int rows, const word *x, const group *groups, const words *panel, lookahead *ahead, floats sums[][2])
{
    ints low[TILE], high[TILE];
    UNROLLED for (int r = 0; r < rows; r++)
        low[r] = high[r] = groups[r].offset + (ints){0};
    UNROLLED for (int s = 0; s < STEPS; s++) {
        look(BYTES, ahead);
        UNROLLED for (int r = 0; r < rows; r++) {
            words row = x[r * STEPS + s] + (words){0};
            low[r] = add_bytes(low[r], panel[2 * s], row);
            high[r] = add_bytes(high[r], panel[2 * s + 1], row);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        PINNED(low[r]);
        PINNED(high[r]);
        sums[r][0] = __builtin_convertvector(low[r], floats), sums[r][1] = __builtin_convertvector(high[r], floats);
    }
}

/* sums = `rows` rows of a tile of bytes, from `first` on, by a panel. `scales` is [chunks][PANEL]. */
INLINE void multiply_byte_rows(
    int rows, int first, const word *x, const words *panel, const floats *scales, int64_t chunks, lookahead ahead,
    floats sums[][2])
{
    floats low[TILE], high[TILE], chunk[TILE][2];
    UNROLLED for (int r = 0; r < rows; r++)
        low[r] = high[r] = (floats){0};
    for (int64_t i = 0; i < chunks; i++, x += chunk_words(BYTES, TILE), panel += 2 * STEPS) {
        const group *groups = (const group *)(x + TILE * STEPS) + first;
        multiply_chunk(rows, x + first * STEPS, groups, panel, &ahead, chunk);
        UNROLLED for (int r = 0; r < rows; r++) {
            low[r] = fused(chunk[r][0] * scales[2 * i], splat(groups[r].scale), low[r]);
            high[r] = fused(chunk[r][1] * scales[2 * i + 1], splat(groups[r].scale), high[r]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        sums[r][0] = low[r], sums[r][1] = high[r];
}

/* sums = the first `rows` rows of a tile by a panel, in any other format. The first four must be constants. */
INLINE void multiply_tile(
    int format, int rows, int height, int order, const word *x, const words *panel, int64_t chunks, lookahead ahead,
    floats sums[][2])
{
    floats low[TILE], high[TILE];
    UNROLLED for (int r = 0; r < rows; r++)
        low[r] = high[r] = (floats){0};
    for (; chunks > 0; chunks--, x += chunk_words(format, height))
        for (int s = 0; s < STEPS; s++, panel += step_vectors(format)) {
            look(format, &ahead);
            words first = format == WIDENED ? widened(panel[0], 0) : panel[0];
            words second = format == WIDENED ? widened(panel[0], 1) : panel[1];
            UNROLLED for (int r = 0; r < rows; r++) {
                words row = x[order == BY_ROWS ? r * STEPS + s : s * height + r] + (words){0};
                low[r] = add_words(format, low[r], first, row);
                high[r] = add_words(format, high[r], second, row);
            }
        }
    UNROLLED for (int r = 0; r < rows; r++) {
        PINNED(low[r]);
        PINNED(high[r]);
        sums[r][0] = low[r], sums[r][1] = high[r];
    }
}
