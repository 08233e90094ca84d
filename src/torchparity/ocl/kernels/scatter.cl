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

#define BATCH 8
#define BLOCK 512

// Hashed, because indices that are much in use tend to be neighbours.
INLINE bool is_mine(long row, uint owners) { return mul_hi((uint)row * 2654435761u, owners) == get_group_id(0); }

// Returns how many it did: it stops at an index that is negative or too large. A batch's indices are all read first.
// Where a processor may not load past a store whose address it doesn't know yet, as in many virtual machines, that
// is four times as fast.
INLINE long update_in_batches(global Element *table, ulong size, global const Element *in, long step,
                              global const INDEX *indices, long length, Factor factor) {
    long i = 0;
    for (; i + BATCH + ELEMENTS_AHEAD <= length; i += BATCH, in += BATCH * step) {
        ulong rows[BATCH];
#pragma unroll
        for (int k = 0; k < BATCH; k++)
            if ((rows[k] = (long)indices[i + k]) >= size) return i;
        FETCH(indices + i + 256);
#pragma unroll
        for (int k = 0; size * SIZE > 1 << 19 && k < BATCH; k++) FETCH(table + indices[i + k + ELEMENTS_AHEAD]);
#pragma unroll
        for (int k = 0; k < BATCH; k++) update(table + rows[k], in[k * step], factor);
    }
    return i;
}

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
    bool is_far = axis.size * axis.stride * SIZE > 1 << 19;
    FOR_EACH_ROW(run, owners ? 0 : get_group_id(0) * plan->chunk, plan->chunk) {
        global Element *to = table + run.a;
        global const Element *from = in + run.b;
        global const INDEX *at = indices + run.c;
        if (run.inner.c) {
            bool is_plain = run.inner.a == 0 && run.inner.c == 1 && axis.stride == 1 && left_out < 0 && !counts;
            long i = is_plain ? update_in_batches(to, axis.size, from, run.inner.b, at, run.length, FACTOR(0)) : 0;
            for (; i < run.length; i++) {
                if (is_far && i + ELEMENTS_AHEAD < run.length)
                    FETCH(to + wrapped(axis, at[(i + ELEMENTS_AHEAD) * run.inner.c]) * axis.stride);
                long index = at[i * run.inner.c], row = wrapped(axis, index);
                if (is_inside(axis, index) && row != left_out)
                    update(to + row * axis.stride + i * run.inner.a, from[i * run.inner.b], FACTOR(row));
            }
            continue;
        }
        // Whole rows, a block at a time. Picking one's own without branching leaves nothing to mispredict.
        long block = run.length < run.inner.size ? 1 : min((run.end - run.at) / run.length, run.outer.size - run.row);
        block = min(block, (long)BLOCK);
        long rows[BLOCK], positions[BLOCK];
        int count = 0;
        for (int k = 0; k < block; k++) {
            long index = at[k * run.outer.c], row = wrapped(axis, index);
            rows[count] = row, positions[count] = k;
            if (is_inside(axis, index)) count += (row != left_out) & (!owners | is_mine(row, owners));
        }
        for (int k = -ROWS_AHEAD; k < count; k++) {
            if (k + ROWS_AHEAD < count) {
                long later = positions[k + ROWS_AHEAD];
                fetch_row(to + later * run.outer.a + rows[k + ROWS_AHEAD] * axis.stride, run.length);
                fetch_row(from + later * run.outer.b, run.length);
            }
            if (k >= 0)
                update_run(to + positions[k] * run.outer.a + rows[k] * axis.stride, run.inner.a,
                           from + positions[k] * run.outer.b, run.inner.b, run.length, FACTOR(rows[k]));
        }
        skip_rows(&run, block - 1);
    }
#endif
}
