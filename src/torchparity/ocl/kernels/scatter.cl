// a[c] = b, or with DTYPE a[c] += scalar * b: index_put, index_copy, index_fill, index_add, embedding's backward.
// values: see indices.cl; then an index to leave out; the number of owners.
//
// With owners, every work-group walks everything and writes only the rows that it owns. Otherwise the walk is shared
// out as usual, and the plan or ATOMIC sees to it that no sum is lost. Without ATOMIC, sums go in the index's order.
#include "walk.cl"
#include "elements.cl"
#include "indices.cl"
#ifdef DTYPE
#include "sums.cl"
#else
typedef int Factor;
#define FACTOR(row) 0
INLINE void update(global Element *out, Element value, Factor factor) { *out = value; }
INLINE void update_run(global Element *out, long step, global const Element *in, long in_step, long length, Factor factor) {
    copy_run(out, step, in, in_step, length, false);
}
#endif

// Hashed, because indices that are much in use tend to be neighbours.
INLINE bool is_mine(long row, uint owners) { return mul_hi((uint)row * 2654435761u, owners) == get_group_id(0); }

KERNEL scatter(COMMON_PARAMETERS, global Element *table, global const Element *in, global const INDEX *indices,
               global const long *counts) {
    table += call.s0, in += call.s1, indices += call.s2;
    Axis axis = indexed_axis(plan, status);
    long left_out = plan->values[3];
    uint owners = plan->values[4];
#if LANES > 1
    if (owners) {
        FOR_EACH_ROW(run, 0, plan->total) {
            long index = indices[run.c], row = wrapped(axis, index);
            if (!is_mine(row, owners) || !is_inside(axis, index) || row == left_out) continue;
            for (long i = get_local_id(0); i < run.length; i += LANES)
                update(table + run.a + row * axis.stride + i * run.inner.a, in[run.b + i * run.inner.b], FACTOR(row));
        }
        return;
    }
    FOR_EACH_RUN(run) {
        long index = indices[run.c], row = wrapped(axis, index);
        if (is_inside(axis, index) && row != left_out) update(table + run.a + row * axis.stride, in[run.b], FACTOR(row));
    }
#else
    bool is_far = axis.size * axis.stride * SIZE > 1 << 20;
    FOR_EACH_ROW(run, owners ? 0 : get_group_id(0) * plan->chunk, plan->chunk) {
        global Element *to = table + run.a;
        global const Element *from = in + run.b;
        global const INDEX *at = indices + run.c;
        if (run.inner.c) {
            for (long i = 0; i < run.length; i++) {
                if (is_far && i + ELEMENTS_AHEAD < run.length)
                    FETCH(to + wrapped(axis, at[(i + ELEMENTS_AHEAD) * run.inner.c]) * axis.stride);
                long index = at[i * run.inner.c], row = wrapped(axis, index);
                if (is_inside(axis, index) && row != left_out)
                    update(to + row * axis.stride + i * run.inner.a, from[i * run.inner.b], FACTOR(row));
            }
            continue;
        }
        if (run.row + ROWS_AHEAD < run.outer.size) {
            long later = wrapped(axis, at[ROWS_AHEAD * run.outer.c]);
            if (!owners || is_mine(later, owners)) {
                fetch_row(to + ROWS_AHEAD * run.outer.a + later * axis.stride, run.length);
                fetch_row(from + ROWS_AHEAD * run.outer.b, run.length);
            }
        }
        long index = *at, row = wrapped(axis, index);
        if ((!owners || is_mine(row, owners)) && is_inside(axis, index) && row != left_out)
            update_run(to + row * axis.stride, run.inner.a, from, run.inner.b, run.length, FACTOR(row));
    }
#endif
}
