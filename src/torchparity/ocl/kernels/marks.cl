// A mask as bits, 64 to a word. Each work-group has a chunk of whole words, and `marks` starts with a count for each.

INLINE global ulong *words_of(global ulong *marks) { return marks + get_num_groups(0); }

INLINE long marks_before_chunk(global const ulong *marks) {
    long count = 0;
    for (uint group = 0; group < get_group_id(0); group++) count += marks[group];
    return count;
}

INLINE long lowest_mark(ulong word) { return popcount(~word & (word - 1)); }

// `first` is the position of the word's first element.
#define FOR_EACH_WORD(first) \
    for (long first = get_group_id(0) * plan->chunk, last = min(first + plan->chunk, plan->total); first < last; first += 64)

// The marks of `word` that lie in `run`, counted from the start of the run.
INLINE ulong marks_in(Run run, ulong word, long first) { return word >> (run.at - first) & ~0ul >> (64 - run.length); }

// On a GPU each lane takes one bit of a word.
INLINE bool lane_is_marked(ulong word) { return word >> get_local_id(0) & 1; }
INLINE long marks_before_lane(ulong word) { return popcount(word & ((1ul << get_local_id(0)) - 1)); }

// For a long chunk a CPU takes eight marks at a time, through a table with eight lane numbers for each byte of marks:
// which lanes are marked, or with `ranks` how many marked lanes come before each.
INLINE bool tabulate(global const Plan *plan, ulong *table, bool ranks) {
    if (min(plan->chunk, plan->total) < 1 << 14) return false;
    table[0] = 0;
    for (uint bits = 1; bits < 256; bits++) {
        uint lane = lowest_mark(bits);
        ulong rest = table[bits & (bits - 1)];
        table[bits] = ranks ? rest + (0x0101010101010100ul << 8 * lane) : rest << 8 | lane;
    }
    return true;
}
