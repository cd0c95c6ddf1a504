/* The prefix index's tree. A root stands for a salt, and each other node for a page of tokens. */
#ifndef WH_CACHE_TRIE_H
#define WH_CACHE_TRIE_H

#include "base/error.h"

typedef struct wh_trie_node {
    struct wh_trie_node *parent, *root;
    struct wh_trie_node *next; /* in its bucket */
    uint64_t hash;
    size_t key_bytes;
    int64_t users;   /* its children, its pages, and the sequences whose last node it is */
    int depth;       /* 0 for a root; a node's page is number depth - 1 of its sequences */
    int32_t pages[]; /* [groups], each possibly WH_NO_PAGE. The key follows. */
} wh_trie_node;

/* All nodes, in one hash table. A zeroed struct with `groups` set is an empty tree. */
typedef struct wh_trie {
    int groups;
    wh_trie_node **buckets;
    size_t bucket_count, node_count;
} wh_trie;

/* The child of parent, or with NULL the root, that has exactly this key; or NULL. */
wh_trie_node *wh_trie_find(const wh_trie *trie, const wh_trie_node *parent, const void *key,
                           size_t bytes);

/* The same, but made if it is missing, and with the caller as one more user. */
wh_status wh_trie_enter(wh_trie *trie, wh_trie_node *parent, const void *key, size_t bytes,
                        wh_trie_node **node);

/* Both accept NULL. A node is freed with its last user. */
wh_trie_node *wh_trie_hold(wh_trie_node *node);
void wh_trie_drop(wh_trie *trie, wh_trie_node *node);

/* Every node must have been freed. */
void wh_trie_free(wh_trie *trie);

#endif
