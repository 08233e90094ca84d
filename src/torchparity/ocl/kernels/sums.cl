// out += factor * value for `scatter`, in DTYPE, of which an element has PARTS. Integers come as unsigned, which wrap.
#include "dtypes.cl"

typedef union { Element element; BITS(DTYPE) parts[PARTS]; } Number;
typedef struct { VALUE(DTYPE) real, imaginary; } Factor;

INLINE Factor unpacked(Element element) {
    Number number = {element};
    return (Factor){LOAD(DTYPE)(number.parts[0]), PARTS == 2 ? LOAD(DTYPE)(number.parts[PARTS - 1]) : 0};
}

#if BY_COUNT && defined(cl_khr_fp64)
#define FACTOR(row) ((Factor){LOAD(DTYPE)(STORE(DTYPE)(1.0 / counts[row])), 0})
#elif BY_COUNT
#define FACTOR(row) ((Factor){LOAD(DTYPE)(STORE(DTYPE)(1.0f / counts[row])), 0})
#else
#define FACTOR(row) unpacked(SCALAR)
#endif

INLINE Element sum(Element total, Element element, Factor factor) {
    Factor old = unpacked(total), value = unpacked(element);
    Number number;
#if PARTS == 2
    if (factor.real != 1 || factor.imaginary != 0)  // or an infinite part would make the other NaN
        value = (Factor){value.real * factor.real - value.imaginary * factor.imaginary,
                         value.real * factor.imaginary + value.imaginary * factor.real};
    number.parts[0] = STORE(DTYPE)(old.real + value.real);
    number.parts[1] = STORE(DTYPE)(old.imaginary + value.imaginary);
#else
    number.parts[0] = STORE(DTYPE)(old.real + 1u * value.real * factor.real);  // 1u: short integers would become int
#endif
    return number.element;
}

#if ATOMIC && SIZE == 8
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#define EXCHANGE atom_cmpxchg
#else
#define EXCHANGE atomic_cmpxchg
#endif

INLINE void update(global Element *out, Element value, Factor factor) {
#if ATOMIC
    Element expected, found = *out;
    do expected = found;
    while ((found = EXCHANGE(out, expected, sum(expected, value, factor))) != expected);
#else
    *out = sum(*out, value, factor);
#endif
}

INLINE void update_run(global Element *out, long step, global const Element *in, long in_step, long length, Factor factor) {
    long i = 0;
#if VECTORS
    if (step == 1 && in_step == 1) {
        for (; i + 16 <= length; i += 16) {
            global BITS(DTYPE) *to = (global BITS(DTYPE) *)out + i;
            STORE16(DTYPE)(LOAD16(DTYPE)(to) + LOAD16(DTYPE)((global const BITS(DTYPE) *)in + i) * factor.real, to);
        }
    }
#endif
    for (; i < length; i++) update(out + i * step, in[i * in_step], factor);
}
