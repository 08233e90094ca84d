// The loops and memory accesses of generated kernels. `codegen/kernel.py` prints the rest.
//
// A kernel has outer positions, and at each may loop over inner ones, as a reduction does. Both are rows of columns.
// Either the outer or the inner columns are spread: over a vector's 16 lanes on a CPU, and over work-items on a GPU.
#include "common.cl"

#define LANE_NUMBERS (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)

// Work-group `group` of `groups` gets the columns from `first` to `last` of each of its rows, in steps of `width`.
#if LANES == 1
#define FOR_EACH_OUTER_ROW(rows, columns, width) \
    for (long steps = ((columns) + (width) - 1) / (width), share = ((rows) * steps + groups - 1) / groups, \
              begin = group * share, end = min(begin + share, (rows) * steps), outer_row = begin / steps, \
              first = (begin - outer_row * steps) * (width), last; \
         (last = min((long)(columns), (end - outer_row * steps) * (width))) > first; outer_row++, first = 0)
#else
// Here `width` is how many work-items share an outer position.
#define FOR_EACH_OUTER_ROW(rows, columns, width) \
    for (long at = (group * LANES + get_local_id(0)) / (width), outer_row, first, last; \
         at < (rows) * (columns) && (outer_row = at, first = peel(&outer_row, columns), last = first + 1); \
         at += groups * LANES / (width))
#endif

// Each of `count` operands' offset at the start of a row. A loop is its size and their strides; the first is the columns'.
INLINE void locate_row(global const long *loops, long rank, const int count, long row, long *offsets) {
#pragma unroll
    for (int k = 0; k < count; k++) offsets[k] = 0;
#pragma nounroll
    for (long d = 1; d < rank && row; d++) {
        loops += count + 1;
        long coordinate = peel(&row, loops[0]);
#pragma unroll
        for (int k = 0; k < count; k++) offsets[k] += coordinate * loops[1 + k];
    }
}

#if LANES == 1
// Only the first `count` lanes are in use. The others load a copy of the first, so that they fail no check by themselves.
#define ACCESS(Bits) \
    INLINE Bits##16 load_##Bits(global const Bits *in, long step, int count) { \
        if (__builtin_expect(step == 1 && count == 16, 1)) return FETCH(in + 2048 / sizeof(Bits)), vload16(0, in); \
        if (step == 0) return (Bits##16)*in; \
        Bits lanes[16]; \
        vstore16((Bits##16)*in, 0, lanes); \
        _Pragma("nounroll") for (int lane = 1; lane < count; lane++) lanes[lane] = in[lane * step]; \
        return vload16(0, lanes); \
    } \
    INLINE void store_##Bits(global Bits *out, long step, int count, Bits##16 bits) { \
        if (__builtin_expect(step == 1 && count == 16, 1)) { \
            vstore16(bits, 0, out); \
        } else { \
            Bits lanes[16]; \
            vstore16(bits, 0, lanes); \
            _Pragma("nounroll") for (int lane = 0; lane < count; lane++) out[lane * step] = lanes[lane]; \
        } \
    }
ACCESS(uchar) ACCESS(ushort) ACCESS(uint) ACCESS(ulong)

#define GATHER(in, at) (in[at.s0], in[at.s1], in[at.s2], in[at.s3], in[at.s4], in[at.s5], in[at.s6], in[at.s7], \
                        in[at.s8], in[at.s9], in[at.sa], in[at.sb], in[at.sc], in[at.sd], in[at.se], in[at.sf])
#else
// Compare and exchange. An element of one or two bytes is exchanged as a part of its word.
#define exchange_uint atomic_cmpxchg
#ifdef cl_khr_int64_base_atomics
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#define exchange_ulong atom_cmpxchg
#endif
#define EXCHANGE_IN_WORD(Bits) INLINE Bits exchange_##Bits(global Bits *out, Bits expected, Bits wanted) { \
    uint byte = (size_t)out & 3, shift = 8 * byte, ours = (uint)(Bits)~0u << shift; \
    volatile global uint *word = (volatile global uint *)((global uchar *)out - byte); \
    for (uint seen = *word, found;; seen = found) { \
        if ((Bits)(seen >> shift) != expected) return seen >> shift; \
        if ((found = atomic_cmpxchg(word, seen, (seen & ~ours) | (uint)wanted << shift)) == seen) return expected; \
    } \
}
EXCHANGE_IN_WORD(uchar) EXCHANGE_IN_WORD(ushort)
#endif

// By squaring. It wraps, and so serves every integer type.
#define POWER(name, Type) INLINE Type name(Type base, Type exponent) { \
    Type result = 1; \
    _Pragma("nounroll") for (int bit = 0; bit < 63; bit++, base *= base, exponent >>= 1) \
        result = (exponent & 1ul) != 0ul ? result * base : result; \
    return result; \
}
POWER(power, ulong) POWER(power16, ulong16)

// sin, cos or tan. PoCL reduces all lanes as it does a huge angle if one of them is huge, which is wrong for the small ones.
#define PERIODIC(function, x) function(x)
#define IS_SMALL_ANGLE(x) (fabs(x) < 0x1p23f)
#define PERIODIC16(function, x) \
    (IS_SMALL_ANGLE(x) ? function(IS_SMALL_ANGLE(x) ? (x) : 0) : all(IS_SMALL_ANGLE(x)) ? (x) : function(x))
