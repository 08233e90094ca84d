// Moving elements of SIZE bytes, whatever their dtype.

#if SIZE == 1
#define ELEMENT uchar
#define SCALAR ((uchar)call.s6)
#elif SIZE == 2
#define ELEMENT ushort
#define SCALAR ((ushort)call.s6)
#elif SIZE == 4
#define ELEMENT uint
#define SCALAR ((uint)call.s6)
#elif SIZE == 8
#define ELEMENT ulong
#define SCALAR ((ulong)call.s6)
#else
#define ELEMENT ulong2
#define SCALAR as_ulong2(call.s67)
#endif
typedef ELEMENT Element;

// A CPU moves whole cache lines.
#define PER_LINE (64 / SIZE)
typedef union { uint16 bits; Element items[PER_LINE]; } Line;
typedef struct __attribute__((packed)) { uint16 bits; } UnalignedLine;

#if LANES == 1 && defined(__clang__)
#define STREAM(bits, out) __builtin_nontemporal_store(bits, (global uint16 *)(out))
#else
#define STREAM(bits, out) (*(global uint16 *)(out) = (bits))
#endif

INLINE void fetch_row(global const Element *row, long length) {
    for (long i = 0; i < min(length, 8L * PER_LINE); i += PER_LINE) FETCH(row + i);
    if (length <= 8L * PER_LINE) FETCH(row + length - 1);  // a row that starts within a line reaches one more
}

INLINE uint16 load_line(global const Element *in) { return ((global const UnalignedLine *)in)->bits; }

// A streaming store bypasses the cache, which saves reading the line first. It must be aligned.
INLINE void store_line(global Element *out, uint16 bits, bool stream) {
    if (stream) STREAM(bits, out);
    else ((global UnalignedLine *)out)->bits = bits;
}

INLINE long elements_before_line(global const Element *out) { return (-(size_t)out & 63) / SIZE; }

// Streaming pays only for whole lines.
INLINE bool suits_streaming(global const Element *out, long length) {
    return length >= 16 * PER_LINE || !(((size_t)out | length * SIZE) & 63);
}

INLINE uint16 reversed(uint16 bits) {
#if SIZE == 16
    return bits.scdef89ab45670123;
#elif SIZE == 8
    return bits.sefcdab8967452301;
#else
    bits = bits.sfedcba9876543210;
    if (SIZE <= 2) bits = bits << 16 | bits >> 16;
    return SIZE == 1 ? (bits & 0x00ff00ffu) << 8 | (bits >> 8 & 0x00ff00ffu) : bits;
#endif
}

INLINE uint16 repeated(Element value) {
    Line line;
#pragma unroll
    for (int k = 0; k < PER_LINE; k++) line.items[k] = value;
    return line.bits;
}

// Sets out[0 .. length) from two expressions in `i`: an element, and the line that starts there.
#define WRITE_LINES(out, length, stream, element, line) do { \
    long i = 0; \
    if ((stream) && suits_streaming(out, length)) { \
        for (long head = elements_before_line(out); i < head; i++) (out)[i] = element; \
        for (; i + PER_LINE <= (length); i += PER_LINE) store_line((out) + i, line, true); \
        for (; i < (length); i++) (out)[i] = element; \
    } else { \
        for (; i + PER_LINE < (length); i += PER_LINE) store_line((out) + i, line, false); \
        i = (length) - PER_LINE; \
        store_line((out) + i, line, false); \
    } \
} while (0)

INLINE void fill_run(global Element *out, long step, Element value, long length, bool stream) {
    if (LANES == 1 && step == 1 && length >= PER_LINE) {
        uint16 line = repeated(value);
        WRITE_LINES(out, length, stream, value, line);
    } else {
        for (long i = 0; i < length; i++) out[i * step] = value;
    }
}

// Writes from the end, so that row after row is read upwards, which a processor foresees.
INLINE void stream_reversed(global Element *out, global const Element *in, long length) {
    long head = elements_before_line(out), i = length - 1;
    for (; (i + 1 - head) % PER_LINE; i--) out[i] = in[-i];
    for (; i >= head; i -= PER_LINE) store_line(out + i + 1 - PER_LINE, reversed(load_line(in - i)), true);
    for (; i >= 0; i--) out[i] = in[-i];
}

INLINE void copy_run(global Element *out, long step, global const Element *in, long in_step, long length, bool stream) {
    bool in_lines = LANES == 1 && step == 1 && length >= PER_LINE;
    if (in_lines && in_step == 1) WRITE_LINES(out, length, stream, in[i], load_line(in + i));
    else if (in_lines && in_step == -1 && stream && suits_streaming(out, length)) stream_reversed(out, in, length);
    else if (in_lines && in_step == -1) WRITE_LINES(out, length, false, in[-i], reversed(load_line(in - i - PER_LINE + 1)));
    else if (in_lines && in_step == 0) fill_run(out, 1, *in, length, stream);
    else for (long i = 0; i < length; i++) out[i * step] = in[i * in_step];
}
