/* A tower's layer in two halves, each of which takes any range of rows, so that it can pause anywhere.
 *
 * The first half projects rows and packs their keys and values. Once all rows have passed it, the second
 * takes rows through attention and the rest of the layer. layers.c includes this file at its end.
 */
#pragma once
#include "attend_bytes.h"

/* Consecutive segments of one length. A row sees the rows of its own segment. */
typedef struct { int64_t length, count; } segments;

static const instruction *attention_in(const program *l)
{
    const instruction *in = l->instructions;
    while (in->kind != ATTEND_ALL)
        in++;
    return in;
}

INLINE int64_t keys_in_span(const instruction *in) { return in->arithmetic == BYTES ? BYTE_SPAN : SPAN; }

INLINE int64_t words_in_span(const instruction *in)
{
    return in->arithmetic == BYTES ? byte_span_words(in->heads.size) : span_words(in->arithmetic, in->heads.size);
}

INLINE int64_t packed_words(const instruction *in, int64_t length)
{
    return in->heads.kv_heads * pieces(length, keys_in_span(in)) * words_in_span(in);
}

INLINE int64_t projected_floats(const instruction *in, const segments *runs, int64_t count)
{
    int64_t rows = 0;
    for (const segments *run = runs; run < runs + count; run++)
        rows += run->length * run->count;
    return pieces(rows * in->inputs, 16) * 16;
}

/* What the first half leaves for the second: all rows' projections, and then each segment's packed spans. */
int64_t kept_floats(const program *l, const segments *runs, int64_t count)
{
    const instruction *in = attention_in(l);
    int64_t floats = projected_floats(in, runs, count);
    for (const segments *run = runs; run < runs + count; run++)
        floats += run->count * packed_words(in, run->length);
    return floats;
}

typedef struct { attention attention; int64_t first; } later_spans;

static void pack_later_span(const void *job, int64_t index, int thread)
{
    const later_spans *later = job;
    __auto_type pack = later->attention.format == BYTES ? pack_byte_span : pack_one_span;
    pack(&later->attention, later->first + index, thread);
}

/* For rows `from` up to `to` of one segment: attend into `out`, or without it pack the spans that they complete. */
static void visit_segment(
    int threads, const instruction *in, float *qkv, word *packed, int64_t length, int64_t from, int64_t to, float *out)
{
    head_shape h = in->heads;
    context memory = {(char *)(qkv + h.heads * h.size), qkv_width(h), 0, NULL};
    sequence s = {h, memory, qkv + from * qkv_width(h), out, to - from, .end = length, .window = length};
    int64_t span = keys_in_span(in), spans = pieces(length, span);
    int64_t panels = pieces(s.count * (h.heads / h.kv_heads), PANEL);
    int64_t first = from / span, end = to < length ? to / span : spans;
    attention a = {in->arithmetic, &s, packed, spans, panels, words_in_span(in)};
    if (out)
        share(threads, a.format == BYTES ? attend_byte_panel : attend_one_panel, &a, h.kv_heads * panels);
    else
        share(threads, pack_later_span, &(later_spans){a, h.kv_heads * first}, h.kv_heads * (end - first));
}

static void visit_segments(
    int threads, const instruction *in, const segments *runs, int64_t count, float *kept, int64_t first,
    int64_t end, float *out)
{
    word *packed = (word *)kept + projected_floats(in, runs, count);
    int64_t start = 0;
    for (const segments *run = runs; run < runs + count; run++)
        for (int64_t i = 0; i < run->count; i++, start += run->length, packed += packed_words(in, run->length)) {
            int64_t from = most(first, start), to = least(end, start + run->length);
            if (from < to)
                visit_segment(threads, in, kept + start * in->inputs, packed, run->length, from - start,
                              to - start, out ? out + (from - first) * in->outputs : NULL);
        }
}

/* Take `rows` rows, from `first` on, through one half. `hidden`, `cos` and `sin` begin at the first of them. */
int run_tower_half(
    const program *l, int is_second, float *hidden, int64_t first, int64_t rows, const float *cos,
    const float *sin, const segments *runs, int64_t count, float *kept, const adapters *a, int threads)
{
    const instruction *middle = attention_in(l);
    int64_t each = block_floats(l), attended = is_second ? pieces(rows * middle->outputs, 16) * 16 : 0;
    float *scratch = scratch_of(attended + threads * each);
    if (!scratch)
        return 1;
    pass p = {l, is_second ? middle + 1 : l->instructions, is_second ? l->instructions + l->count : middle,
              .places = {[HIDDEN] = hidden, [PROJECTED] = kept + first * middle->inputs, [ATTENDED] = scratch},
              .rows = rows, .cos = cos, .sin = sin, .adapters = a ? *a : (adapters){0}};
    WITHOUT_SUBNORMALS {
        if (is_second)
            visit_segments(threads, middle, runs, count, kept, first, first + rows, scratch);
        over_rows(threads, run_block_of_rows, &p, rows, scratch + attended, each);
        if (!is_second)
            visit_segments(threads, middle, runs, count, kept, first, first + rows, NULL);
    }
    return 0;
}
