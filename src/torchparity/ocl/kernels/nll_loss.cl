// The negative log-likelihood loss in DTYPE, summed in SUM. The walk is over the targets: `a` is each one's loss or
// its gradient, `b` its scores or theirs, and `c` the target.
// values: the number of classes; their stride; 0; the weights' stride; the target to ignore.
#include "walk.cl"
#include "dtypes.cl"
#include "indices.cl"

typedef BITS(DTYPE) Stored;
#define WEIGHT(target) (weights ? LOAD(DTYPE)(weights[call.s3 + (target) * plan->values[3]]) : 1)

#if STAGE == 0
// Writes each loss if there are `losses`, and each work-item's sums of losses and weights.
KERNEL nll_loss(COMMON_PARAMETERS, global Stored *losses, global const Stored *scores, global const INDEX *targets,
                global const Stored *weights, global SUM *sums) {
    scores += call.s1, targets += call.s2;
    Axis axis = indexed_axis(plan, status);
    long ignored = plan->values[4];
    SUM total = 0, total_weight = 0;
    FOR_EACH_RUN(run) {
        for (long i = 0; i < run.length; i++) {
            long target = targets[run.c + i * run.inner.c];
            SUM loss = 0;
            if (target != ignored && is_inside(axis, target)) {
                SUM weight = WEIGHT(target);
                loss = -(SUM)LOAD(DTYPE)(scores[run.b + i * run.inner.b + target * axis.stride]) * weight;
                total += loss, total_weight += weight;
            }
            if (losses) losses[call.s0 + run.a + i * run.inner.a] = STORE(DTYPE)(loss);
        }
    }
    sums[2 * get_global_id(0)] = total, sums[2 * get_global_id(0) + 1] = total_weight;
}

#elif STAGE == 1
// Adds those sums up. Here the values are: how many there are; whether to take the mean.
KERNEL nll_loss(COMMON_PARAMETERS, global Stored *loss, global Stored *weight, global const SUM *sums) {
    if (get_global_id(0)) return;
    SUM total = 0, total_weight = 0;
    for (long i = 0; i < plan->values[0]; i++) total += sums[2 * i], total_weight += sums[2 * i + 1];
    loss[call.s0] = STORE(DTYPE)(plan->values[1] ? total / total_weight : total);
    weight[call.s1] = STORE(DTYPE)(total_weight);
}

#else
// The backward pass, into zeros. There is a `total_weight` only for a mean.
KERNEL nll_loss(COMMON_PARAMETERS, global const Stored *incoming, global Stored *gradient, global const INDEX *targets,
                global const Stored *weights, global const Stored *total_weight) {
    incoming += call.s0, gradient += call.s1, targets += call.s2;
    Axis axis = indexed_axis(plan, status);
    long ignored = plan->values[4];
    VALUE(DTYPE) divisor = total_weight ? LOAD(DTYPE)(total_weight[call.s4]) : 1;
    FOR_EACH_RUN(run) {
        for (long i = 0; i < run.length; i++) {
            long target = targets[run.c + i * run.inner.c];
            if (target == ignored || !is_inside(axis, target)) continue;
            Stored share = STORE(DTYPE)(-LOAD(DTYPE)(incoming[run.a + i * run.inner.a]) / divisor);
            gradient[run.b + i * run.inner.b + target * axis.stride] = STORE(DTYPE)(LOAD(DTYPE)(share) * WEIGHT(target));
        }
    }
}
#endif
