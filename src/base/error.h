/* Recording the cause of a failure, and passing a status up. */
#ifndef WH_BASE_ERROR_H
#define WH_BASE_ERROR_H

#include "writehead/base.h"

/* Exported for libwritehead-engine, but not part of the public interface. */
#define WH_PRIVATE_API WH_API

/* Sets this thread's message. wh_last_error() may be among the arguments, to add context. */
WH_PRIVATE_API void wh_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* return WH_FAIL(WH_INVALID, "heads is %d; it must be at least 1", heads); */
#define WH_FAIL(status, ...) (wh_set_error(__VA_ARGS__), (wh_status)(status))

#define WH_TRY(call)                                                                               \
    do {                                                                                           \
        wh_status tried_ = (call);                                                                 \
        if (tried_ != WH_OK) return tried_;                                                        \
    } while (0)

static inline wh_status wh_check_range(const char *name, int64_t value, int64_t low, int64_t high) {
    if (value >= low && value <= high) return WH_OK;
    return WH_FAIL(WH_INVALID, "%s is %lld; it must be from %lld to %lld", name, (long long)value,
                   (long long)low, (long long)high);
}

#define WH_REQUIRE(pointer)                                                                        \
    do {                                                                                           \
        if (!(pointer)) return WH_FAIL(WH_INVALID, "%s is NULL", #pointer);                        \
    } while (0)

#endif
