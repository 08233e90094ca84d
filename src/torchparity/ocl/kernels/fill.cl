// a = scalar. values: whether to stream.
#include "walk.cl"
#include "elements.cl"

KERNEL fill(COMMON_PARAMETERS, global Element *out) {
    out += call.s0;
    bool stream = plan->values[0];
    FOR_EACH_RUN(run) fill_run(out + run.a, run.inner.a, SCALAR, run.length, stream);
}
