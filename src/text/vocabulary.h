/* The tokens: their ids by text, and their texts by id. */
#ifndef WH_TEXT_VOCABULARY_H
#define WH_TEXT_VOCABULARY_H

#include "text/source.h"
#include "text/token_table.h"

typedef struct wh_vocabulary {
    struct wh_token_slot *slots; /* [slot_count]: a hash table of the model's own tokens */
    size_t slot_count, count;    /* count is of those tokens */
    char *keys;                  /* their texts */
    wh_token_table texts;        /* of added tokens too */
    wh_list reserved;            /* a bool for each of the first ids */
} wh_vocabulary;

/* Fills a zeroed struct, which is to be freed after a failure too. */
wh_status wh_vocabulary_load(wh_vocabulary *vocabulary, const wh_source *source);
void wh_vocabulary_free(wh_vocabulary *vocabulary);

/* The id of one of the model's own tokens, or WH_NO_ID. */
int32_t wh_vocabulary_find(const wh_vocabulary *vocabulary, wh_span text);

/* In a conversation, a reserved token comes only from the template. */
wh_status wh_vocabulary_reserve(wh_vocabulary *vocabulary, int32_t id);

static inline bool wh_vocabulary_is_reserved(const wh_vocabulary *vocabulary, int32_t id) {
    return (size_t)id < vocabulary->reserved.bytes && ((const bool *)vocabulary->reserved.data)[id];
}

#endif
