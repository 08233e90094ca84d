// Turns a contiguous mask into marks, and counts them.
#include "walk.cl"
#include "marks.cl"

#if LANES == 1
// One bit for each byte that is not zero: the multiplication collects their top bits in the top byte.
INLINE ulong word_at(global const uchar *mask) {
    ulong8 bytes = (ulong8)(as_ulong2(vload16(0, mask)), as_ulong2(vload16(1, mask)),
                            as_ulong2(vload16(2, mask)), as_ulong2(vload16(3, mask)));
    ulong8 tops = (((bytes & 0x7f7f7f7f7f7f7f7ful) + 0x7f7f7f7f7f7f7f7ful) | bytes) & 0x8080808080808080ul;
    return as_ulong(convert_uchar8(tops * 0x0002040810204081ul >> 56));
}
#endif

KERNEL mark(COMMON_PARAMETERS, global ulong *marks, global const uchar *mask) {
    mask += call.s1;
    global ulong *words = words_of(marks);
    local uint halves[2];
    long count = 0;
    FOR_EACH_WORD(first) {
        ulong word = 0;
#if LANES == 1
        if (first + 64 <= last) word = word_at(mask + first);
        else for (int bit = 0; first + bit < last; bit++) word |= (ulong)(mask[first + bit] != 0) << bit;
#else
        int lane = get_local_id(0);
        if (lane < 2) halves[lane] = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (first + lane < last && mask[first + lane]) atomic_or(halves + lane / 32, 1u << lane % 32);
        barrier(CLK_LOCAL_MEM_FENCE);
        word = upsample(halves[1], halves[0]);
        barrier(CLK_LOCAL_MEM_FENCE);
#endif
        if (get_local_id(0) == 0) words[first / 64] = word;
        count += popcount(word);
    }
    if (get_local_id(0) == 0) marks[get_group_id(0)] = count;
}
