/* Telling the caller how a conversion is getting on. */
#ifndef WH_CONVERT_WATCHER_H
#define WH_CONVERT_WATCHER_H

#include "writehead/base.h"

/* A stage that succeeds ends with a call in which done == total. */
typedef struct wh_watcher {
    void (*show)(void *context, const char *stage, int64_t done, int64_t total);
    void *context;
} wh_watcher;

static inline void wh_watcher_show(wh_watcher w, const char *stage, int64_t done, int64_t total) {
    w.show(w.context, stage, done, total);
}

#endif
