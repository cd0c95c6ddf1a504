/* Keeps the vocabulary in a few flat blocks, so that the source can go. */
#include "tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/memory.h"

/* Open addressing, at most half full. */
typedef struct wh_token_slot {
    uint32_t hash; /* 0 in an empty slot */
    wh_listed_token token;
} slot;

static uint32_t hash_of(wh_span text) { return wh_hash(text.data, text.length, 0) | 1U << 31; }

/* The text's slot, or the empty one where it would go. */
static slot *find_slot(const wh_vocabulary *vocabulary, wh_span text, uint32_t hash) {
    for (size_t i = hash;; i++) {
        slot *s = &vocabulary->slots[i & (vocabulary->slot_count - 1)];
        if (!s->hash || (s->hash == hash && s->token.end - s->token.start == text.length &&
                         memcmp(vocabulary->keys + s->token.start, text.data, text.length) == 0))
            return s;
    }
}

int32_t wh_vocabulary_find(const wh_vocabulary *vocabulary, wh_span text) {
    const slot *found = find_slot(vocabulary, text, hash_of(text));
    return found->hash ? found->token.id : WH_NO_ID;
}

wh_status wh_vocabulary_set_role(wh_vocabulary *vocabulary, int32_t id, wh_token_role role) {
    wh_list *roles = &vocabulary->roles;
    while (roles->bytes <= (size_t)id) WH_TRY(wh_list_append(roles, &(uint8_t){WH_TEXT_TOKEN}, 1));
    ((uint8_t *)roles->data)[id] = role;
    return WH_OK;
}

/* A token that is listed again takes its later id, and its earlier listing is struck out. */
static wh_status index_tokens(wh_vocabulary *vocabulary, const wh_source *source, bool *struck) {
    const wh_listed_token *tokens = source->tokens.data;
    size_t count = source->tokens.bytes / sizeof *tokens, first = tokens->start;
    for (vocabulary->slot_count = 2; vocabulary->slot_count < 2 * count;)
        vocabulary->slot_count *= 2;
    vocabulary->slots = wh_calloc(vocabulary->slot_count, sizeof(slot), "the vocabulary");
    vocabulary->keys = wh_calloc(tokens[count - 1].end - first, 1, "the vocabulary");
    if (!vocabulary->slots || !vocabulary->keys) return WH_NO_MEMORY;
    memcpy(vocabulary->keys, (char *)source->texts.data + first, tokens[count - 1].end - first);
    for (size_t i = count; i-- > 0;) {
        wh_span text = wh_source_text(source, tokens[i].start, tokens[i].end);
        uint32_t hash = hash_of(text);
        slot *place = find_slot(vocabulary, text, hash);
        struck[i] = place->hash != 0;
        if (struck[i]) continue;
        *place = (slot){hash, {tokens[i].start - first, tokens[i].end - first, tokens[i].id}};
        vocabulary->count++;
    }
    return WH_OK;
}

static wh_status set_text(wh_vocabulary *vocabulary, wh_span text, int32_t id) {
    if (id == WH_NO_ID)
        return WH_FAIL(WH_CORRUPT, "vocab: the id of \"%.*s\" must be an integer from 0 to %d",
                       (int)text.length, text.data, WH_MAX_ID);
    if (wh_token_table_get(&vocabulary->texts, id).data)
        return WH_FAIL(WH_CORRUPT, "vocab: \"%.*s\" is the second token with the id %d",
                       (int)text.length, text.data, id);
    return wh_token_table_set(&vocabulary->texts, id, text);
}

wh_status wh_vocabulary_load(wh_vocabulary *vocabulary, const wh_source *source) {
    const wh_listed_token *tokens = source->tokens.data;
    size_t count = source->tokens.bytes / sizeof *tokens;
    const json_t *model = json_object_get(source->settings, "model");
    if (!count || !json_is_object(json_object_get(model, "vocab")))
        return WH_FAIL(WH_CORRUPT, "the model needs a vocab that maps tokens to ids");
    bool *struck = wh_calloc(count, sizeof *struck, "the vocabulary");
    wh_status status = struck ? index_tokens(vocabulary, source, struck) : WH_NO_MEMORY;
    for (size_t i = 0; i < count && status == WH_OK; i++)
        if (!struck[i])
            status = set_text(vocabulary, wh_source_text(source, tokens[i].start, tokens[i].end),
                              tokens[i].id);
    free(struck);
    return status;
}

void wh_vocabulary_free(wh_vocabulary *vocabulary) {
    free(vocabulary->slots);
    free(vocabulary->keys);
    wh_token_table_free(&vocabulary->texts);
    free(vocabulary->roles.data);
}
