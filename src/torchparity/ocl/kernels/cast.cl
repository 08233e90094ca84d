// a = b, from the dtype FROM to the dtype TO. values: whether to negate the real part; and the imaginary part.
#include "walk.cl"
#include "dtypes.cl"

KERNEL cast(COMMON_PARAMETERS, global BITS(TO) *out, global const BITS(FROM) *in) {
    out += call.s0 * TO_PARTS, in += call.s1 * FROM_PARTS;
    bool negate_real = plan->values[0], negate_imaginary = plan->values[1];
    FOR_EACH_RUN(run) {
        long i = 0;
#if LANES == 1 && VECTORS
        if (run.inner.a == 1 && run.inner.b == 1 && !negate_real)
            for (; i + 16 <= run.length; i += 16) STORE16(TO)(LOAD16(FROM)(in + run.b + i), out + run.a + i);
#endif
        for (; i < run.length; i++) {
            global BITS(TO) *to = out + (run.a + i * run.inner.a) * TO_PARTS;
            global const BITS(FROM) *from = in + (run.b + i * run.inner.b) * FROM_PARTS;
            VALUE(FROM) real = LOAD(FROM)(from[0]), imaginary = FROM_PARTS == 2 ? LOAD(FROM)(from[1]) : 0;
            if (negate_real) real = -real;
            if (negate_imaginary) imaginary = -imaginary;
            to[0] = STORE(TO)(real);
            if (TO_PARTS == 2) to[1] = STORE(TO)(imaginary);
#if TO_BOOL
            to[0] |= imaginary != 0;
#endif
        }
    }
}
