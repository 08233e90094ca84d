// What every kernel uses.
//
// LANES is the size of a work-group. It is 1 on a CPU, where each of a few work-items takes a long chunk of the walk,
// row by row. On a GPU neighbouring work-items take neighbouring elements.

#define KERNEL kernel __attribute__((reqd_work_group_size(LANES, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define JOIN_(first, second) first##second
#define JOIN(first, second) JOIN_(first, second)

// Prefetching is harmless at any address. OpenCL's own `prefetch` does nothing on a CPU.
#if LANES == 1 && defined(__clang__)
#define FETCH(address) __builtin_prefetch((const void *)(size_t)(address))
// Only as far as the second cache.
#define FETCH_FAR(address) __builtin_prefetch((const void *)(size_t)(address), 0, 2)
#else
#define FETCH(address) ((void)0)
#define FETCH_FAR(address) ((void)0)
#endif

// Takes the next coordinate off a position. 64-bit division is slow, above all on GPUs.
INLINE long peel(long *rest, long size) {
    long whole = *rest;
    *rest = whole < size ? 0 : whole >> 32 ? whole / size : (uint)whole / (uint)size;
    return whole - *rest * size;
}
