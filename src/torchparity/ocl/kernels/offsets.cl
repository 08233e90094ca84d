// a = c * stride, or a += that: several indices become one. values: see indices.cl; then whether to add.
#include "walk.cl"
#include "indices.cl"

KERNEL offsets(COMMON_PARAMETERS, global long *out, global const INDEX *indices) {
    out += call.s0, indices += call.s1;
    Axis axis = indexed_axis(plan, status);
    bool add = plan->values[3];
    FOR_EACH_RUN(run) {
        for (long i = 0; i < run.length; i++) {
            long index = indices[run.c + i * run.inner.c], offset = is_inside(axis, index) ? wrapped(axis, index) : 0;
            global long *total = out + run.a + i * run.inner.a;
            *total = offset * axis.stride + (add ? *total : 0);
        }
    }
}
