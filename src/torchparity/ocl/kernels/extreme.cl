// max.dim and min.dim: a and c get the first extreme of b along one dimension, and its position.
// values: that dimension's size; its stride; on a GPU, whether a whole work-group searches each row.
//
// Elements are read as the integer type STORED, and compared as keys of the type KEY, of which the largest wins. So no
// float is rounded or flushed, and float64 needs no support from the device.
#include "walk.cl"

#define KEY16 JOIN(KEY, 16)
#define AS_KEY16 JOIN(convert_, KEY16)
#ifdef INFINITE
// NaN beats everything, and -0 ties with 0.
#define SIZE_OF(x) ((x) & (KEY)MAGNITUDE)
#define KEY_OF(x) (SIZE_OF(x) > (KEY)INFINITE ? (KEY)MAGNITUDE : ((x) ^ (KEY)FLIP) < (KEY)0 ? -SIZE_OF(x) : SIZE_OF(x))
#else
#define KEY_OF(x) ((x) ^ (KEY)FLIP)
#endif

typedef struct { KEY key; long position; } Best;

INLINE KEY key_at(global const STORED *in) { KEY x = *in; return KEY_OF(x); }

INLINE Best better(Best first, Best second) {
    return second.key > first.key || (second.key == first.key && second.position < first.position) ? second : first;
}

INLINE Best search(global const STORED *in, long step, long start, long end, long by, Best best) {
    for (long i = start; i < end; i += by) {
        KEY key = key_at(in + i * step);
        best.position = key > best.key ? i : best.position;
        best.key = max(key, best.key);
    }
    return best;
}

#if LANES == 1
#define TILE 32
typedef union { KEY16 vector; KEY items[16]; } Keys;

INLINE KEY16 keys_at(global const STORED *in) { KEY16 x = AS_KEY16(vload16(0, in)); return KEY_OF(x); }

#define FOLD(pick, x) pick(pick(pick(x.s0, x.s1), pick(x.s2, x.s3)), pick(pick(x.s4, x.s5), pick(x.s6, x.s7)))

// Along a contiguous row: each of 16 lanes keeps its own best.
INLINE Best search_row(global const STORED *in, long length) {
    KEY16 best = keys_at(in), where = 0;
    long i = 16;
    for (; i + 16 <= length; i += 16) {
        FETCH(in + i + 2048 / sizeof(STORED));
        KEY16 keys = keys_at(in + i);
        where = keys > best ? (KEY)i : where;
        best = keys > best ? keys : best;
    }
    JOIN(KEY, 8) halved = max(best.lo, best.hi);
    KEY top = FOLD(max, halved);
    where = best == top ? where + (KEY16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15) : (KEY)INT_MAX;
    halved = min(where.lo, where.hi);
    return search(in, 1, i, length, 1, (Best){top, FOLD(min, halved)});
}

// Down neighbouring columns, 16 * `vectors` at once, so that memory is read in order.
INLINE void search_columns(global const STORED *in, long step, long length, int vectors, Keys *where) {
    KEY16 best[TILE];
    for (int v = 0; v < vectors; v++) best[v] = keys_at(in + 16 * v), where[v].vector = 0;
    for (long i = 1; i < length; i++) {
        for (int v = 0; v < vectors; v++) {
            KEY16 keys = keys_at(in + i * step + 16 * v);
            where[v].vector = keys > best[v] ? (KEY)i : where[v].vector;
            best[v] = keys > best[v] ? keys : best[v];
        }
    }
}
#endif

#define RECORD(i, position) (values[run.a + (i) * run.inner.a] = in[run.b + (i) * run.inner.b + (position) * step], \
                             positions[run.c + (i) * run.inner.c] = (position))

KERNEL extreme(COMMON_PARAMETERS, global STORED *values, global const STORED *in, global long *positions) {
    values += call.s0, in += call.s1, positions += call.s2;
    long length = plan->values[0], step = plan->values[1];
#if LANES > 1
    local Best found[LANES];
    int lane = get_local_id(0);
    for (long at = get_group_id(0); plan->values[2] && at < plan->total; at += get_num_groups(0)) {
        Run run = first_row(plan, at, 1);
        found[lane] = search(in + run.b, step, lane, length, LANES, (Best){key_at(in + run.b), 0});
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lane == 0) {
            Best best = found[0];
            for (int other = 1; other < LANES; other++) best = better(best, found[other]);
            RECORD(0, best.position);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (plan->values[2]) return;
#endif
    FOR_EACH_RUN(run) {
        long i = 0;
#if LANES == 1
        for (; step == 1 && length >= 16 && length < INT_MAX && i < run.length; i++) {
            long position = search_row(in + run.b + i * run.inner.b, length).position;
            RECORD(i, position);
        }
        while (run.inner.b == 1 && length < INT_MAX && i + 16 <= run.length) {
            Keys where[TILE];
            int vectors = min((long)TILE, (run.length - i) / 16);
            search_columns(in + run.b + i, step, length, vectors, where);
            for (int k = 0; k < 16 * vectors; k++, i++) RECORD(i, (long)where[k / 16].items[k % 16]);
        }
#endif
        for (; i < run.length; i++) {
            global const STORED *row = in + run.b + i * run.inner.b;
            long position = search(row, step, 1, length, 1, (Best){key_at(row), 0}).position;
            RECORD(i, position);
        }
    }
}
