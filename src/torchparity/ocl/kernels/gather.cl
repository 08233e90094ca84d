// a = b[c]: index, index_select and embedding. values: see indices.cl; then whether to stream; whether b is far
// larger than the cache nearest to the core.
#include "walk.cl"
#include "elements.cl"
#include "indices.cl"

INLINE Element element_at(Axis axis, global const Element *table, long index) {
    return is_inside(axis, index) ? table[wrapped(axis, index) * axis.stride] : 0;
}

INLINE uint16 line_at(Axis axis, global const Element *table, global const INDEX *indices) {
    Line line;
#pragma unroll
    for (int k = 0; k < PER_LINE; k++) line.items[k] = element_at(axis, table, indices[k]);
    return line.bits;
}

KERNEL gather(COMMON_PARAMETERS, global Element *out, global const Element *table, global const INDEX *indices) {
    out += call.s0, table += call.s1, indices += call.s2;
    Axis axis = indexed_axis(plan, status);
    bool stream = plan->values[3], is_far = LANES == 1 && plan->values[4];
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
            if (is_inside(axis, row))
                copy_run(to, run.inner.a, from + wrapped(axis, row) * axis.stride, run.inner.b, run.length, stream);
            continue;
        }
        long i = 0;
        if (is_far && run.inner.b == 0) {
            for (; i + ELEMENTS_AHEAD < run.length; i++) {
                FETCH(from + wrapped(axis, index[(i + ELEMENTS_AHEAD) * run.inner.c]) * axis.stride);
                to[i * run.inner.a] = element_at(axis, from, index[i * run.inner.c]);
            }
        }
#if LANES == 1 && SIZE >= 4
        if (!i && stream && run.inner.a == 1 && run.inner.b == 0 && run.inner.c == 1 && run.length >= PER_LINE) {
            if (axis.stride == 1) fetch_row(from + 8 * run.outer.b, axis.size);
            WRITE_LINES(to, run.length, true, element_at(axis, from, index[i]), line_at(axis, from, index + i));
            continue;
        }
#endif
        for (; i < run.length; i++)
            to[i * run.inner.a] = element_at(axis, from + i * run.inner.b, index[i * run.inner.c]);
    }
}
