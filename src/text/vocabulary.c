/* Keeps the vocabulary in a few flat blocks, so that the JSON tree can go. */
#include "text/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

#include "base/memory.h"

typedef struct wh_entry {
    UT_hash_handle hh;
    int32_t id;
} entry;

int32_t wh_id_from_json(const json_t *value) {
    json_int_t id = json_integer_value(value);
    return json_is_integer(value) && id >= 0 && id <= WH_MAX_ID ? id : WH_NO_ID;
}

int32_t wh_vocabulary_find(const wh_vocabulary *vocabulary, wh_span text) {
    entry *found;
    HASH_FIND(hh, vocabulary->by_text, text.data, text.length, found);
    return found ? found->id : WH_NO_ID;
}

wh_status wh_vocabulary_reserve(wh_vocabulary *vocabulary, int32_t id) {
    wh_list *reserved = &vocabulary->reserved;
    while (reserved->bytes <= (size_t)id)
        WH_TRY(wh_list_append(reserved, &(bool){false}, sizeof(bool)));
    ((bool *)reserved->data)[id] = true;
    return WH_OK;
}

/* text lies in vocabulary->keys. */
static wh_status add_token(wh_vocabulary *vocabulary, wh_span text, const json_t *value) {
    int32_t id = wh_id_from_json(value);
    if (id == WH_NO_ID)
        return WH_FAIL(WH_CORRUPT, "vocab: the id of \"%.*s\" must be an integer from 0 to %d",
                       (int)text.length, text.data, WH_MAX_ID);
    if (wh_token_table_get(&vocabulary->texts, id).data)
        return WH_FAIL(WH_CORRUPT, "vocab: \"%.*s\" is the second token with the id %d",
                       (int)text.length, text.data, id);
    entry *added = &vocabulary->entries[vocabulary->count++];
    added->id = id;
    HASH_ADD_KEYPTR(hh, vocabulary->by_text, text.data, text.length, added);
    if (!added->hh.tbl) return WH_FAIL(WH_NO_MEMORY, "out of memory for the vocabulary");
    return wh_token_table_set(&vocabulary->texts, id, text);
}

wh_status wh_vocabulary_load(wh_vocabulary *vocabulary, json_t *model) {
    json_t *tokens = json_object_get(model, "vocab"), *id;
    if (!json_object_size(tokens))
        return WH_FAIL(WH_CORRUPT, "the model needs a vocab that maps tokens to ids");
    const char *key;
    size_t length, total = 0;
    json_object_keylen_foreach(tokens, key, length, id) total += length;
    vocabulary->keys = wh_calloc(total, 1, "the vocabulary");
    vocabulary->entries = wh_calloc(json_object_size(tokens), sizeof(entry), "the vocabulary");
    if (!vocabulary->keys || !vocabulary->entries) return WH_NO_MEMORY;
    char *text = vocabulary->keys;
    json_object_keylen_foreach(tokens, key, length, id) {
        WH_TRY(add_token(vocabulary, (wh_span){memcpy(text, key, length), length}, id));
        text += length;
    }
    return WH_OK;
}

void wh_vocabulary_free(wh_vocabulary *vocabulary) {
    HASH_CLEAR(hh, vocabulary->by_text);
    free(vocabulary->entries);
    free(vocabulary->keys);
    wh_token_table_free(&vocabulary->texts);
    free(vocabulary->reserved.data);
}
