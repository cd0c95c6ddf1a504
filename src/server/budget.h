/* One limit on the memory that all clients together make the server hold: bodies, parsed requests
 * and replies. All of this belongs to the event loop's thread. */
#ifndef WH_SERVER_BUDGET_H
#define WH_SERVER_BUDGET_H

#include <event2/event.h>
#include <sys/queue.h>

#include "server/metrics.h"

typedef struct budget budget;

/* What one connection or request holds. Its owner sets the first three fields. */
typedef struct claim {
    /* Must bring the claim to 0 or close it. wh_last_error() has the words for its client. */
    void (*evict)(void *owner);
    void *owner;
    double stalled_since; /* when it began to wait for its client, by wh_seconds(); or 0 */

    budget *budget;
    size_t bytes;
    bool was_large;
    LIST_ENTRY(claim) link;
} claim;

wh_status budget_create(size_t limit, struct event_base *base, metrics *m, budget **b);
void budget_destroy(budget *b);
size_t budget_limit(const budget *b);

void claim_open(claim *c, budget *b);
void claim_close(claim *c);

/* Changes the claim, if need be by evicting others: first those that have been stalled for a
 * second, then those over twice its size. If that would not be enough, it changes nothing, and sets
 * wh_last_error(). A claim can always shrink. */
bool claim_ask(claim *c, size_t bytes);

/* Changes the claim whatever the limit, for a few bytes that cannot be refused any more. */
void claim_set(claim *c, size_t bytes);

#endif
