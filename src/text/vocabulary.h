/* The tokens: their ids by text, and their texts by id. */
#ifndef WH_TEXT_VOCABULARY_H
#define WH_TEXT_VOCABULARY_H

#include "text/fields.h"
#include "text/token_table.h"

enum { WH_NO_ID = -1, WH_MAX_ID = (1 << 21) - 1 };

/* WH_NO_ID unless the value is an integer from 0 to WH_MAX_ID. */
int32_t wh_id_from_json(const json_t *value);

typedef struct wh_vocabulary {
    struct wh_entry *entries, *by_text; /* the model's own tokens, and their hash table */
    size_t count;                       /* of those */
    char *keys;                         /* what the entries' keys point into */
    wh_token_table texts;               /* of added tokens too */
    wh_list reserved;                   /* a bool for each of the first ids */
} wh_vocabulary;

/* Fills a zeroed struct, which is to be freed after a failure too. */
wh_status wh_vocabulary_load(wh_vocabulary *vocabulary, json_t *model);
void wh_vocabulary_free(wh_vocabulary *vocabulary);

/* The id of one of the model's own tokens, or WH_NO_ID. */
int32_t wh_vocabulary_find(const wh_vocabulary *vocabulary, wh_span text);

/* In a conversation, a reserved token comes only from the template. */
wh_status wh_vocabulary_reserve(wh_vocabulary *vocabulary, int32_t id);

static inline bool wh_vocabulary_is_reserved(const wh_vocabulary *vocabulary, int32_t id) {
    return (size_t)id < vocabulary->reserved.bytes && ((const bool *)vocabulary->reserved.data)[id];
}

#endif
