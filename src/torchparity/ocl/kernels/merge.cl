// One pass of a stable merge sort of each row. An entry is a key and its position.
// Runs of `width` entries are merged in pairs, of which only the first `kept` matter. With a width of 0, runs of
// `chunk` are sorted by insertion. A work-item writes `chunk` entries at a time, from where it finds the two runs split.
#include "common.cl"

typedef struct { long length, width, kept, chunk, chunks_per_pair, pairs_per_row, total; } Plan;
typedef struct { long offsets[2]; } Call;

INLINE void insert_each(global long2 *out, global const long2 *in, long count) {
    for (long i = 0; i < count; i++) {
        long2 entry = in[i];
        long at = i;
        for (; at && entry.x < out[at - 1].x; at--) out[at] = out[at - 1];
        out[at] = entry;
    }
}

// Writes out[start .. end).
INLINE void merge_part(global long2 *out, global const long2 *left, long lefts, global const long2 *right, long rights,
                       long start, long end) {
    long i = max(start - rights, 0L);
    for (long high = min(start, lefts); i < high;) {
        long middle = (i + high) / 2;
        if (left[middle].x <= right[start - middle - 1].x) i = middle + 1;
        else high = middle;
    }
    long j = start - i, at = start;
    for (; at < end && i < lefts && j < rights; at++) {
        long takes_right = right[j].x < left[i].x;  // without a branch, which random keys would defeat
        out[at] = *(takes_right ? right + j : left + i);
        j += takes_right, i += 1 - takes_right;
    }
    for (; at < end; at++) out[at] = i < lefts ? left[i++] : right[j++];
}

KERNEL merge(global const Plan *plan, Call call, global long *status, global long2 *out, global const long2 *in) {
    long share = LANES == 1 ? (plan->total + get_num_groups(0) - 1) / get_num_groups(0) : 1;
    long last = LANES == 1 ? min(plan->total, (long)(get_global_id(0) + 1) * share) : plan->total;
    for (long item = get_global_id(0) * share; item < last; item += LANES == 1 ? 1 : get_global_size(0)) {
        long row = item, chunk = peel(&row, plan->chunks_per_pair), pair = peel(&row, plan->pairs_per_row);
        long width = plan->width, first = pair * (width ? 2 * width : plan->chunk), rest = plan->length - first;
        first += row * plan->length;
        if (!width) {
            insert_each(out + first, in + first, min(rest, plan->chunk));
            continue;
        }
        long lefts = min(min(rest, width), plan->kept), rights = min(clamp(rest - width, 0L, width), plan->kept);
        long start = chunk * plan->chunk, end = min(min(start + plan->chunk, lefts + rights), plan->kept);
        if (start < end) merge_part(out + first, in + first, lefts, in + first + width, rights, start, end);
    }
}
