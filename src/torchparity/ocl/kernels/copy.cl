// a = b. Negative strides make it a flip. values: whether to stream; where b starts.
#include "walk.cl"
#include "elements.cl"

KERNEL copy(COMMON_PARAMETERS, global Element *out, global const Element *in) {
    out += call.s0, in += call.s1 + plan->values[1];
    bool stream = plan->values[0];
    FOR_EACH_RUN(run) copy_run(out + run.a, run.inner.a, in + run.b, run.inner.b, run.length, stream);
}
