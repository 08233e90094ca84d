// Moves the marked elements of `a` to a list (masked_select), or with UNPACK from one (masked_scatter).
// values: the list's stride.
#include "walk.cl"
#include "elements.cl"
#include "marks.cl"

#if UNPACK
#define MOVE(offset, number) (spread[offset] = list[(number) * step])
#define MOVE_RUN(run, number) copy_run(spread + run.a, run.inner.a, list + (number) * step, step, run.length, false)
#else
#define MOVE(offset, number) (list[(number) * step] = spread[offset])
#define MOVE_RUN(run, number) copy_run(list + (number) * step, step, spread + run.a, run.inner.a, run.length, false)
#endif

KERNEL compact(COMMON_PARAMETERS, global Element *spread, global Element *list, global ulong *marks) {
    spread += call.s0, list += call.s1;
    long step = plan->values[0], number = marks_before_chunk(marks);
    global const ulong *words = words_of(marks);
    FOR_EACH_WORD(first) {
        ulong word = words[first / 64];
        if (!word) continue;
#if LANES == 1
        FOR_EACH_ROW(run, first, 64) {
            if (word == ~0ul) {
                MOVE_RUN(run, number);
                number += run.length;
                continue;
            }
            if (popcount(word) > 8) fetch_row(spread + run.a + 512, run.length);
            for (ulong rest = marks_in(run, word, first); rest; rest &= rest - 1, number++)
                MOVE(run.a + lowest_mark(rest) * run.inner.a, number);
        }
#else
        if (lane_is_marked(word)) MOVE(first_row(plan, first + get_local_id(0), 1).a, number + marks_before_lane(word));
        number += popcount(word);
#endif
    }
}
