/* Integer helpers, and size arithmetic that cannot wrap. */
#ifndef WH_BASE_SIZES_H
#define WH_BASE_SIZES_H

#include "writehead/base.h"

/* For what a GPU's kernels use too. */
#ifdef __CUDACC__
#define WH_ANY_DEVICE static inline __host__ __device__
#else
#define WH_ANY_DEVICE static inline
#endif

#define WH_COUNT(array) (sizeof(array) / sizeof *(array))

enum { WH_LINE = 64 }; /* bytes in a CPU cache line, and in the widest vector */

WH_ANY_DEVICE int64_t wh_min(int64_t a, int64_t b) { return a < b ? a : b; }
WH_ANY_DEVICE int64_t wh_max(int64_t a, int64_t b) { return a > b ? a : b; }
WH_ANY_DEVICE int64_t wh_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
WH_ANY_DEVICE int64_t wh_round_up(int64_t a, int64_t b) { return wh_ceil_div(a, b) * b; }

/* These stick at SIZE_MAX, which every allocator then refuses. */
static inline size_t wh_size_mul(size_t a, size_t b) {
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

static inline size_t wh_size_add(size_t a, size_t b) {
    size_t sum;
    return __builtin_add_overflow(a, b, &sum) ? SIZE_MAX : sum;
}

/* Adds an array to *total bytes, and returns its offset. Each array starts on a cache line. */
static inline size_t wh_carve(size_t *total, size_t count, size_t size) {
    size_t offset = *total;
    *total = wh_size_add(offset, wh_size_mul(wh_size_mul(count, size) / WH_LINE + 1, WH_LINE));
    return offset;
}

/* Lays arrays out in one buffer. Take them once with no memory, to count its bytes, and again with
 * the buffer, to get their addresses. */
typedef struct wh_carver {
    char *memory;
    size_t bytes;
} wh_carver;

static inline void *wh_take(wh_carver *c, size_t count, size_t size) {
    size_t offset = wh_carve(&c->bytes, count, size);
    return c->memory ? c->memory + offset : NULL;
}

#endif
