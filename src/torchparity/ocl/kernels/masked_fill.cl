// a = c ? scalar : b.
#include "walk.cl"
#include "elements.cl"

KERNEL masked_fill(COMMON_PARAMETERS, global Element *out, global const Element *in, global const uchar *mask) {
    out += call.s0, in += call.s1, mask += call.s2;
    Element value = SCALAR;
    FOR_EACH_RUN(run) {
        long i = 0;
#if LANES == 1 && SIZE <= 8
        if (run.inner.a == 1 && run.inner.b == 1 && run.inner.c == 1) {
            for (; i + 16 <= run.length; i += 16) {
                JOIN(ELEMENT, 16) flags = JOIN(JOIN(convert_, ELEMENT), 16)(vload16(0, mask + run.c + i));
                vstore16(flags != (Element)0 ? value : vload16(0, in + run.b + i), 0, out + run.a + i);
            }
        }
#endif
        if (LANES == 1 && run.inner.c == 0) {
            if (mask[run.c]) fill_run(out + run.a, run.inner.a, value, run.length, false);
            else if (out != in) copy_run(out + run.a, run.inner.a, in + run.b, run.inner.b, run.length, false);
            continue;
        }
        // Without a branch, which a random mask would defeat.
        for (; i < run.length; i++) {
            Element chosen = (Element)(-(long)(mask[run.c + i * run.inner.c] != 0));
            out[run.a + i * run.inner.a] = (value & chosen) | (in[run.b + i * run.inner.b] & ~chosen);
        }
    }
}
