/* Adds up the claims, chooses whom to evict, and gives freed memory back to the system. */
#include "server/budget.h"

#include <malloc.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"

enum { STALL_SECONDS = 1, TRIM_SECONDS = 1, TRIM_BYTES = 64 << 10 };

struct budget {
    size_t limit, used;
    LIST_HEAD(, claim) claims;
    metrics *metrics;
    struct event *trim;
};

/* free() returns only the heap's end to the system. */
static void on_trim(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what, (void)context;
    malloc_trim(0);
}

static void trim_soon(budget *b) {
    if (!evtimer_pending(b->trim, NULL))
        evtimer_add(b->trim, &(struct timeval){.tv_sec = TRIM_SECONDS});
}

wh_status budget_create(size_t limit, struct event_base *base, metrics *m, budget **created) {
    budget *b = wh_calloc(1, sizeof *b, "the server");
    if (!b) return WH_NO_MEMORY;
    *b = (budget){limit, .metrics = m, .trim = evtimer_new(base, on_trim, NULL)};
    if (!b->trim) {
        free(b);
        return WH_FAIL(WH_NO_MEMORY, "out of memory for the server");
    }
    metrics_set_memory(m, 0, limit);
    *created = b;
    return WH_OK;
}

void budget_destroy(budget *b) {
    if (b) event_free(b->trim);
    free(b);
}

size_t budget_limit(const budget *b) { return b->limit; }

void claim_open(claim *c, budget *b) {
    c->budget = b;
    LIST_INSERT_HEAD(&b->claims, c, link);
}

void claim_close(claim *c) {
    claim_set(c, 0);
    if (c->was_large) trim_soon(c->budget); /* a request outlives its reply by up to a step */
    LIST_REMOVE(c, link);
}

void claim_set(claim *c, size_t bytes) {
    budget *b = c->budget;
    if (bytes == c->bytes) return;
    c->was_large |= bytes >= TRIM_BYTES;
    if (bytes < c->bytes && c->bytes >= TRIM_BYTES) trim_soon(b);
    b->used = b->used - c->bytes + bytes;
    c->bytes = bytes;
    metrics_set_memory(b->metrics, b->used, b->limit);
}

/* The next to evict so that `asker` can have `bytes`; NULL if evicting all would not be enough. */
static claim *choose_victim(const claim *asker, size_t bytes) {
    const budget *b = asker->budget;
    double now = wh_seconds();
    claim *stalled = NULL, *large = NULL;
    size_t kept = 0;
    for (claim *c = LIST_FIRST(&b->claims); c; c = LIST_NEXT(c, link)) {
        if (c == asker || c->bytes == 0) continue;
        bool is_stalled = c->stalled_since && now - c->stalled_since >= STALL_SECONDS;
        claim **best = is_stalled ? &stalled : c->bytes / 2 > bytes ? &large : NULL;
        if (!best) kept += c->bytes;
        else if (!*best || c->bytes > (*best)->bytes) *best = c;
    }
    if (kept + bytes > b->limit) return NULL;
    return stalled ? stalled : large;
}

bool claim_ask(claim *c, size_t bytes) {
    budget *b = c->budget;
    if (bytes > b->limit && bytes > c->bytes) {
        wh_set_error("the request and its answer need over %zu bytes of memory, which is this "
                     "server's limit for all requests together (--request-memory)",
                     b->limit);
        return false;
    }
    while (bytes > c->bytes && b->used - c->bytes + bytes > b->limit) {
        wh_set_error("this server's %zu bytes of memory for requests and answers are in use "
                     "(--request-memory); try again shortly",
                     b->limit);
        claim *victim = choose_victim(c, bytes);
        if (!victim) return false;
        victim->evict(victim->owner);
    }
    claim_set(c, bytes);
    return true;
}
