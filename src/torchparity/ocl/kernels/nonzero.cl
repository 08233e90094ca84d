// The coordinates of the marked elements. A dimension's `a` is the offset of its column in the result.
// values: the stride of the result's rows; its number of columns.
#include "walk.cl"
#include "marks.cl"

KERNEL nonzero(COMMON_PARAMETERS, global long *out, global ulong *marks) {
    long step = plan->values[0], columns = plan->values[1];
    out += call.s0 + marks_before_chunk(marks) * step;
#if LANES == 1
    ulong table[256];
    global long *end = out + (step == 1 && tabulate(plan, table, false) ? marks[get_group_id(0)] : 0);
#endif
    global const ulong *words = words_of(marks);
    FOR_EACH_WORD(first) {
        ulong word = words[first / 64];
        if (!word) continue;
#if LANES == 1
        FOR_EACH_ROW(run, first, 64) {
            ulong marked = marks_in(run, word, first);
            long position = run.at, start = peel(&position, run.inner.size), count = popcount(marked);
            global long *to = out + run.inner.a;
            if (count > 8 && out + 72 <= end) {  // eight at a time, which overshoots
                for (int j = 0; j < 64; j += 8) {
                    uint bits = marked >> j & 0xff;
                    FETCH(to + 256);
                    vstore8(convert_long8(as_uchar8(table[bits])) + (start + j), 0, to);
                    to += popcount(bits);
                }
            } else {
                for (; marked; marked &= marked - 1, to += step) *to = start + lowest_mark(marked);
            }
            for (int d = 1; count && d < columns; d++) {
                long coordinate = peel(&position, plan->dims[d].size);
                to = out + plan->dims[d].a;
                for (long i = 0; i < count; i++) to[i * step] = coordinate;
            }
            out += count * step;
        }
#else
        long position = first + get_local_id(0);
        for (int d = 0; lane_is_marked(word) && d < columns; d++)
            out[marks_before_lane(word) * step + plan->dims[d].a] = peel(&position, plan->dims[d].size);
        out += popcount(word) * step;
#endif
    }
}
