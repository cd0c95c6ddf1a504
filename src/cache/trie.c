/* Finds a node by its parent and its key. The hash only picks a bucket. */
#include "cache/trie.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/memory.h"
#include "base/sizes.h"
#include "cache/slabs.h"

enum { MIN_BUCKETS = 64 };

static uint64_t hash_of(const wh_trie_node *parent, const void *key, size_t bytes) {
    return wh_hash(key, bytes, (uintptr_t)parent);
}

static wh_trie_node **bucket_of(const wh_trie *trie, uint64_t hash) {
    return &trie->buckets[hash & (trie->bucket_count - 1)];
}

static void link_node(wh_trie *trie, wh_trie_node *node) {
    wh_trie_node **bucket = bucket_of(trie, node->hash);
    node->next = *bucket;
    *bucket = node;
}

wh_trie_node *wh_trie_find(const wh_trie *trie, const wh_trie_node *parent, const void *key,
                           size_t bytes) {
    if (!trie->buckets) return NULL;
    for (wh_trie_node *node = *bucket_of(trie, hash_of(parent, key, bytes)); node;
         node = node->next)
        if (node->parent == parent && node->key_bytes == bytes &&
            memcmp(node->pages + trie->groups, key, bytes) == 0)
            return node;
    return NULL;
}

static wh_status grow(wh_trie *trie) {
    wh_trie grown = *trie;
    grown.bucket_count = trie->buckets ? 2 * trie->bucket_count : MIN_BUCKETS;
    grown.buckets = wh_calloc(grown.bucket_count, sizeof(wh_trie_node *), "the prefix index");
    if (!grown.buckets) return WH_NO_MEMORY;
    for (size_t i = 0; trie->buckets && i < trie->bucket_count; i++) {
        for (wh_trie_node *node = trie->buckets[i], *next; node; node = next) {
            next = node->next;
            link_node(&grown, node);
        }
    }
    free(trie->buckets);
    trie->buckets = grown.buckets;
    trie->bucket_count = grown.bucket_count;
    return WH_OK;
}

wh_status wh_trie_enter(wh_trie *trie, wh_trie_node *parent, const void *key, size_t bytes,
                        wh_trie_node **node) {
    *node = wh_trie_hold(wh_trie_find(trie, parent, key, bytes));
    if (*node) return WH_OK;
    if (trie->node_count == trie->bucket_count) WH_TRY(grow(trie));
    size_t key_offset = sizeof(wh_trie_node) + trie->groups * sizeof(int32_t);
    wh_trie_node *made = wh_calloc(1, wh_size_add(key_offset, bytes), "the prefix index");
    if (!made) return WH_NO_MEMORY;
    *made = (wh_trie_node){.parent = wh_trie_hold(parent),
                           .root = parent ? parent->root : made,
                           .hash = hash_of(parent, key, bytes),
                           .key_bytes = bytes,
                           .users = 1,
                           .depth = parent ? parent->depth + 1 : 0};
    for (int g = 0; g < trie->groups; g++) made->pages[g] = WH_NO_PAGE;
    memcpy(made->pages + trie->groups, key, bytes);
    link_node(trie, made);
    trie->node_count++;
    *node = made;
    return WH_OK;
}

wh_trie_node *wh_trie_hold(wh_trie_node *node) {
    if (node) node->users++;
    return node;
}

void wh_trie_drop(wh_trie *trie, wh_trie_node *node) {
    while (node && --node->users == 0) {
        wh_trie_node *parent = node->parent, **link = bucket_of(trie, node->hash);
        while (*link != node) link = &(*link)->next;
        *link = node->next;
        trie->node_count--;
        free(node);
        node = parent;
    }
}

void wh_trie_free(wh_trie *trie) { free(trie->buckets); }
