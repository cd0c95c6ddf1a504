/* Circular lists. An item's link is its first member, and a list's own link closes the circle. */
#ifndef WH_CACHE_LIST_H
#define WH_CACHE_LIST_H

#include <stddef.h>

typedef struct wh_link {
    struct wh_link *previous, *next;
} wh_link;

static inline void wh_link_init(wh_link *list) { *list = (wh_link){list, list}; }

/* NULL if the list is empty. */
static inline void *wh_link_first(const wh_link *list) {
    return list->next == list ? NULL : list->next;
}

static inline void wh_link_append(wh_link *list, wh_link *link) {
    *link = (wh_link){list->previous, list};
    link->previous->next = link;
    list->previous = link;
}

static inline void wh_link_remove(wh_link *link) {
    link->previous->next = link->next;
    link->next->previous = link->previous;
}

#endif
