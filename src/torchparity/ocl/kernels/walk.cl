// Walking up to three strided tensors, a, b and c, in step. `walk.py` makes the plans.
#include "common.cl"

// A dimension's size, and each tensor's stride along it, in elements.
typedef struct { long size, a, b, c; } Dim;

// Dimensions go from the innermost outwards. There are at least two. Each kernel says what its `values` are.
typedef struct { long rank, total, chunk, values[5]; Dim dims[64]; } Plan;

// `call` holds what changes between launches of one plan: each tensor's offset, and a scalar in its last 16 bytes.
#define COMMON_PARAMETERS global const Plan *plan, long8 call, global long *status

// Elements `at` to `at + length` of the walk, which lie in one row and start at offsets a, b and c.
typedef struct { long at, end, length, row, a, b, c; Dim inner, outer; } Run;

INLINE void seek(global const Plan *plan, Run *run) {
    long rest = run->at, column = peel(&rest, run->inner.size);
    run->row = peel(&rest, run->outer.size);
    run->a = column * run->inner.a + run->row * run->outer.a;
    run->b = column * run->inner.b + run->row * run->outer.b;
    run->c = column * run->inner.c + run->row * run->outer.c;
    for (int d = 2; rest && d < plan->rank; d++) {
        Dim dim = plan->dims[d];
        long i = peel(&rest, dim.size);
        run->a += i * dim.a, run->b += i * dim.b, run->c += i * dim.c;
    }
    run->length = min(run->inner.size - column, run->end - run->at);
}

INLINE Run first_row(global const Plan *plan, long at, long count) {
    Run run = {at, min(at + count, plan->total), 0, 0, 0, 0, 0, plan->dims[0], plan->dims[1]};
    seek(plan, &run);
    return run;
}

INLINE void next_row(global const Plan *plan, Run *run) {
    run->at += run->length;
    if (run->length == run->inner.size && ++run->row < run->outer.size) {
        run->a += run->outer.a, run->b += run->outer.b, run->c += run->outer.c;
        run->length = min(run->length, run->end - run->at);
    } else if (run->at < run->end) {
        seek(plan, run);
    }
}

// For whole rows, within the second dimension.
INLINE void skip_rows(Run *run, long count) {
    run->at += count * run->length, run->row += count;
    run->a += count * run->outer.a, run->b += count * run->outer.b, run->c += count * run->outer.c;
}

#define FOR_EACH_ROW(run, first, count) \
    for (Run run = first_row(plan, first, count); run.at < run.end; next_row(plan, &run))

// This work-item's share of the walk.
#if LANES == 1
#define FOR_EACH_RUN(run) FOR_EACH_ROW(run, get_group_id(0) * plan->chunk, plan->chunk)
#else
#define FOR_EACH_RUN(run) \
    for (Run run = first_row(plan, get_global_id(0), 1); run.at < plan->total; \
         run = first_row(plan, run.at + get_global_size(0), 1))
#endif
