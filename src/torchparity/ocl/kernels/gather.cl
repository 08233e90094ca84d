// a = b[c]: index, index_select and embedding. values: see indices.cl; then whether to stream; and how the index is used.
#include "walk.cl"
#include "elements.cl"
#include "indices.cl"

// FAR: the table is much larger than the nearest caches. SHARED: every row has the same index, of at most MOST_SHARED.
enum { NEAR, FAR, SHARED };
#define MOST_SHARED 4096

INLINE Element element_at(Axis axis, global const Element *table, long index) {
    return is_inside(axis, index) ? table[wrapped(axis, index) * axis.stride] : 0;
}

#if LANES == 1
// Rows that are too short and odd to be streamed one by one are collected in the cache, and streamed together.
// A few lines at a time keep loads and stores in flight together. There is room for one more row, of under 16 lines.
#define COLLECTED (8 * PER_LINE)
typedef struct __attribute__((packed)) { uint16 bits; } CollectedLine;
typedef struct { global Element *out; long count; Element items[COLLECTED + 17 * PER_LINE]; } Collector;

INLINE bool suits_collecting(bool stream, Dim inner) {
    return stream && inner.a == 1 && inner.size >= PER_LINE && inner.size < 16 * PER_LINE && inner.size % PER_LINE;
}

// Writes the whole lines, and with `is_last` the rest too.
INLINE void drain(Collector *rows, bool is_last) {
    long i = 0, count = rows->count;
    for (long head = min(elements_before_line(rows->out), count); i < head; i++) rows->out[i] = rows->items[i];
    for (; i + PER_LINE <= count; i += PER_LINE) store_line(rows->out + i, ((CollectedLine *)(rows->items + i))->bits, true);
    for (; is_last && i < count; i++) rows->out[i] = rows->items[i];
    *(CollectedLine *)rows->items = *(CollectedLine *)(rows->items + i);
    rows->out += i, rows->count -= i;
}

// Adds out[0 .. length), which is at least a line, from the line that starts at each `i`.
#define COLLECT(rows, to, length, line) do { \
    if ((to) != rows.out + rows.count) drain(&rows, true), rows.out = (to); \
    Element *row_start = rows.items + rows.count; \
    long i = 0; \
    for (; i + PER_LINE < (length); i += PER_LINE) ((CollectedLine *)(row_start + i))->bits = line; \
    i = (length) - PER_LINE; \
    ((CollectedLine *)(row_start + i))->bits = line; \
    if ((rows.count += (length)) >= COLLECTED) drain(&rows, false); \
} while (0)

// From a contiguous table.
INLINE uint16 line_at(Axis axis, global const Element *table, global const INDEX *indices, bool fetch) {
    Line line;
    if (fetch) FETCH(indices + 256);
#pragma unroll
    for (int k = 0; k < PER_LINE; k++) {
        if (fetch) FETCH(table + indices[k + ELEMENTS_AHEAD]);
        long index = indices[k];
        line.items[k] = (ulong)index < (ulong)axis.size ? table[index] : element_at(axis, table, index);
    }
    return line.bits;
}

INLINE uint16 line_by_offsets(global const Element *row, const uint *offsets) {
    Line line;
#pragma unroll
    for (int k = 0; k < PER_LINE; k++) line.items[k] = row[offsets[k]];
    return line.bits;
}

// The index is checked and scaled once, and not for every row.
INLINE void gather_shared(global const Plan *plan, Axis axis, global Element *out, global const Element *table,
                          global const INDEX *indices, bool stream) {
    uint offsets[MOST_SHARED];
    Dim inner = plan->dims[0];
    for (long i = 0; i < inner.size; i++) {
        long index = indices[i * inner.c];
        if (!is_inside(axis, index)) return;
        offsets[i] = wrapped(axis, index) * axis.stride;
    }
    Collector rows;
    rows.out = out, rows.count = 0;
    FOR_EACH_RUN(run) {
        global Element *to = out + run.a;
        global const Element *row = table + run.b;
        if (axis.size * axis.stride <= 8 * PER_LINE) fetch_row(row + ROWS_AHEAD * run.outer.b, axis.size * axis.stride);
        if (SIZE >= 4 && suits_collecting(stream, inner) && run.length >= PER_LINE)
            COLLECT(rows, to, run.length, line_by_offsets(row, offsets + i));
        else if (SIZE >= 4 && inner.a == 1 && run.length >= PER_LINE)
            WRITE_LINES(to, run.length, stream, row[offsets[i]], line_by_offsets(row, offsets + i));
        else for (long i = 0; i < run.length; i++) to[i * inner.a] = row[offsets[i]];
    }
    drain(&rows, true);
}
#endif

KERNEL gather(COMMON_PARAMETERS, global Element *out, global const Element *table, global const INDEX *indices) {
    out += call.s0, table += call.s1, indices += call.s2;
    Axis axis = indexed_axis(plan, status);
    bool stream = plan->values[3], is_far = LANES == 1 && plan->values[4] == FAR;
#if LANES == 1
    if (plan->values[4] == SHARED) {
        gather_shared(plan, axis, out, table, indices, stream);
        return;
    }
    Collector rows;
    rows.out = out, rows.count = 0;
#endif
    FOR_EACH_RUN(run) {
        global Element *to = out + run.a;
        global const Element *from = table + run.b;
        global const INDEX *index = indices + run.c;
        if (run.inner.c == 0 && (LANES > 1 || run.length > 1)) {
            if (is_far && run.row + ROWS_AHEAD < run.outer.size) {
                long later = wrapped(axis, index[ROWS_AHEAD * run.outer.c]) * axis.stride;
                fetch_row(from + ROWS_AHEAD * run.outer.b + later, (run.length - 1) * run.inner.b + 1);
            }
            long row = *index;
            if (!is_inside(axis, row)) continue;
            from += wrapped(axis, row) * axis.stride;
#if LANES == 1
            if (suits_collecting(stream, run.inner) && run.inner.b == 1 && run.length >= PER_LINE) {
                COLLECT(rows, to, run.length, load_line(from + i));
                continue;
            }
#endif
            copy_run(to, run.inner.a, from, run.inner.b, run.length, stream);
            continue;
        }
        long done = 0;
#if LANES == 1 && SIZE >= 4
        if (run.inner.a == 1 && run.inner.b == 0 && run.inner.c == 1 && axis.stride == 1 && run.length >= 128) {
            done = run.length - ELEMENTS_AHEAD;
            WRITE_LINES(to, done, stream, element_at(axis, from, index[i]), line_at(axis, from, index + i, is_far));
        }
#endif
        for (long i = done; i < run.length; i++) {
            if (is_far && i + ELEMENTS_AHEAD < run.length)
                FETCH(from + wrapped(axis, index[(i + ELEMENTS_AHEAD) * run.inner.c]) * axis.stride);
            to[i * run.inner.a] = element_at(axis, from + i * run.inner.b, index[i * run.inner.c]);
        }
    }
#if LANES == 1
    drain(&rows, true);
#endif
}
