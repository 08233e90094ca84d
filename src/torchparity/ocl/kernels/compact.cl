// Moves the marked elements of `a` to a list (masked_select), or with UNPACK from one (masked_scatter).
// values: the list's stride; 0.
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

#if LANES == 1 && SIZE == 4
// 64 neighbours. It touches up to eight places of the list beyond those that it moves. `zero` keeps the compiler from
// making a masked store, which is very slow on AMD's processors.
INLINE void move_word(global uint *spread, global uint *list, ulong word, const ulong *table, long zero) {
#pragma unroll
    for (int j = 0; j < 8; j++) {
        uint bits = word >> 8 * j & 0xff;
        uint8 lanes = convert_uint8(as_uchar8(table[bits])), here = vload8(j, spread + zero);
#if UNPACK
        vstore8((bits & (uint8)(1, 2, 4, 8, 16, 32, 64, 128)) != 0 ? shuffle(vload8(0, list), lanes) : here, j, spread);
#else
        vstore8(shuffle(here, lanes), 0, list);
#endif
        list += popcount(bits);
    }
}
#endif

KERNEL compact(COMMON_PARAMETERS, global Element *spread, global Element *list, global ulong *marks) {
    spread += call.s0, list += call.s1;
    long step = plan->values[0], number = marks_before_chunk(marks);
    global const ulong *words = words_of(marks);
#if LANES == 1 && SIZE == 4
    ulong table[256];
    long end = step == 1 && plan->dims[0].a == 1 && tabulate(plan, table, UNPACK) ? number + marks[get_group_id(0)] : 0;
#endif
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
#if SIZE == 4
            if (run.length == 64 && number + 72 <= end && popcount(word) > 4) {
                fetch_row(spread + run.a + 512, 64), fetch_row(list + number + 256, 32);
                move_word(spread + run.a, list + number, word, table, plan->values[1]);
                number += popcount(word);
                continue;
            }
#endif
            for (ulong rest = marks_in(run, word, first); rest; rest &= rest - 1, number++)
                MOVE(run.a + lowest_mark(rest) * run.inner.a, number);
        }
#else
        if (lane_is_marked(word)) MOVE(first_row(plan, first + get_local_id(0), 1).a, number + marks_before_lane(word));
        number += popcount(word);
#endif
    }
}
