// out[channel][position] = the sum over taps of in[channel][tap][table[tap][position]], where -1 adds nothing.
// With one tap it lays windows out as a matrix's columns; with the inverse table it adds such columns up again.
#include "common.cl"
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

// `extent` is how many elements of `in` may be read for a channel and a tap.
typedef struct { long channels, positions, taps, channel_step, tap_step, extent; } Plan;
typedef struct { long offsets[3]; } Call;

#define REAL16 JOIN(REAL, 16)
#define MASK16 JOIN(MASK, 16)
#define INDEX16 JOIN(INDEX, 16)
#define AS_MASK JOIN(convert_, MASK16)
#define CHANNELS 8
// Adding to this changes nothing, not even the sign of a zero.
#define START ((REAL)-0.0f)

INLINE REAL element(global const Plan *plan, global const REAL *in, global const INDEX *table) {
    REAL sum = START;
    for (long tap = 0; tap < plan->taps; tap++) {
        long at = table[tap * plan->positions];
        sum += at >= 0 ? in[tap * plan->tap_step + at] : 0;
    }
    return sum;
}

#if LANES == 1
#define ACROSS(pick, x) (x = pick(x, x.s89abcdef01234567), x = pick(x, x.s45670123cdef89ab), \
                         x = pick(x, x.s23016745ab89efcd), pick(x.s0, x.s1))

// Adds a tap for 16 positions to the sums of CHANNELS channels. Mostly their elements are neighbours in memory, apart
// from those in the padding, or every other one of 32.
INLINE void add_tap(REAL16 *sums, global const REAL *in, long step, int channels, INDEX16 at, long extent) {
    const INDEX16 lanes = (INDEX16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15), is_read = at >= (INDEX)0;
    const MASK16 mask = AS_MASK(is_read);
    if (!any(is_read)) {
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) sums[c] += (REAL)0;
        return;
    }
    for (INDEX gap = 1; gap <= 2; gap++) {
        INDEX16 starts = is_read ? at - gap * lanes : (INDEX16)(-64), highest = starts;
        INDEX start = ACROSS(max, highest);
        if (start < 0 || start + 16 * gap > extent || any(is_read & (starts != start))) continue;
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) {
            global const REAL *from = in + min(c, channels - 1) * step + start;
            REAL16 values = gap == 1 ? vload16(0, from) : (REAL16)(vload16(0, from).even, vload16(1, from).even);
            sums[c] += mask ? values : (REAL16)0;
        }
        return;
    }
    INDEX offsets[16];
    vstore16(max(at, (INDEX)0), 0, offsets);
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
        global const REAL *from = in + min(c, channels - 1) * step;
#define FOUR(i) from[offsets[i]], from[offsets[i + 1]], from[offsets[i + 2]], from[offsets[i + 3]]
        sums[c] += mask ? (REAL16)(FOUR(0), FOUR(4), FOUR(8), FOUR(12)) : (REAL16)0;
    }
}
#endif

KERNEL taps(global const Plan *plan, Call call, global long *status, global REAL *out, global const REAL *in,
            global const INDEX *table) {
    out += call.offsets[0], in += call.offsets[1], table += call.offsets[2];
    const long positions = plan->positions, step = plan->channel_step;
#if LANES == 1
    long blocks = (positions + 15) / 16, total = (plan->channels + CHANNELS - 1) / CHANNELS * blocks;
    long share = (total + get_num_groups(0) - 1) / get_num_groups(0), first = get_group_id(0) * share;
    long channel = first / blocks * CHANNELS, position = first % blocks * 16;
    for (long left = min(share, total - first); left > 0; left--) {
        int channels = min((long)CHANNELS, plan->channels - channel);
        global const REAL *from = in + channel * step;
        global REAL *to = out + channel * positions;
        if (position + 16 <= positions) {
            REAL16 sums[CHANNELS];
#pragma unroll
            for (int c = 0; c < CHANNELS; c++) sums[c] = START;
            for (long tap = 0; tap < plan->taps; tap++) {
                INDEX16 at = vload16(0, table + tap * positions + position);
                add_tap(sums, from + tap * plan->tap_step, step, channels, at, plan->extent);
            }
#pragma unroll
            for (int c = 0; c < CHANNELS; c++) vstore16(sums[c], 0, to + min(c, channels - 1) * positions + position);
        } else {
            for (int c = 0; c < channels; c++)
                for (long p = position; p < positions; p++) to[c * positions + p] = element(plan, from + c * step, table + p);
        }
        if ((position += 16) >= positions) position = 0, channel += CHANNELS;
    }
#else
    for (long at = get_global_id(0); at < plan->channels * positions; at += get_global_size(0)) {
        long channel = at, position = peel(&channel, positions);
        out[at] = element(plan, in + channel * step, table + position);
    }
#endif
}
