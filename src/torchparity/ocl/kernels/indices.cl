// Indices of the type INDEX. values: the size of the indexed dimension; its stride; what a negative index gains.

typedef struct { long size, stride, wrap; global long *status; } Axis;

INLINE Axis indexed_axis(global const Plan *plan, global long *status) {
    return (Axis){plan->values[0], plan->values[1], plan->values[2], status};
}

INLINE long wrapped(Axis axis, long index) { return index + (index >> 63 & axis.wrap); }

// Where this is false the element must be left alone, and the host raises.
INLINE bool is_inside(Axis axis, long index) {
    if ((ulong)wrapped(axis, index) < (ulong)axis.size) return true;
    axis.status[0] = 1, axis.status[1] = index;
    return false;
}

// How far ahead to prefetch.
#define ROWS_AHEAD 12
#define ELEMENTS_AHEAD 48
