/* The tokens: their ids by text, and their texts by id. */
#ifndef WH_TOKENIZER_VOCABULARY_H
#define WH_TOKENIZER_VOCABULARY_H

#include "tokenizer/source.h"
#include "tokenizer/token_table.h"

typedef struct wh_vocabulary {
    struct wh_token_slot *slots; /* [slot_count]: a hash table of the model's own tokens */
    size_t slot_count, count;    /* count is of those tokens */
    char *keys;                  /* their texts */
    wh_token_table texts;        /* of added tokens too */
    wh_list roles;               /* a wh_token_role in a byte for each of the first ids */
} wh_vocabulary;

/* Fills a zeroed struct, which is to be freed after a failure too. */
wh_status wh_vocabulary_load(wh_vocabulary *vocabulary, const wh_source *source);
void wh_vocabulary_free(wh_vocabulary *vocabulary);

/* The id of one of the model's own tokens, or WH_NO_ID. */
int32_t wh_vocabulary_find(const wh_vocabulary *vocabulary, wh_span text);

/* In a conversation, control tokens and special ones are reserved: only the template writes them.
 * They differ in whether the file calls them special. */
typedef enum wh_token_role { WH_TEXT_TOKEN, WH_CONTROL_TOKEN, WH_SPECIAL_TOKEN } wh_token_role;

wh_status wh_vocabulary_set_role(wh_vocabulary *vocabulary, int32_t id, wh_token_role role);

static inline wh_token_role wh_vocabulary_role(const wh_vocabulary *vocabulary, int32_t id) {
    const uint8_t *roles = vocabulary->roles.data;
    return (size_t)id < vocabulary->roles.bytes ? roles[id] : WH_TEXT_TOKEN;
}

static inline bool wh_vocabulary_is_reserved(const wh_vocabulary *vocabulary, int32_t id) {
    return wh_vocabulary_role(vocabulary, id) != WH_TEXT_TOKEN;
}

#endif
