/* Keeps the tokens in a few flat arrays: their texts by id, and their ids by text. */
#include <stdlib.h>

#include "base/hash.h"
#include "base/memory.h"
#include "tokenizer/bpe.h"

/* ---- Texts by id ---- */

/* Offsets into the bytes. The end is past the string's NUL, so it is 0 only for an unused id. */
typedef struct string_range {
    size_t start, end;
} string_range;

int32_t wh_token_table_end(const wh_token_table *table) {
    return table->ranges.bytes / sizeof(string_range);
}

wh_status wh_token_table_set(wh_token_table *table, int32_t id, wh_span bytes) {
    size_t start = table->bytes.bytes;
    WH_TRY(wh_list_pad(&table->ranges, (id + 1) * sizeof(string_range)));
    WH_TRY(wh_list_reserve(&table->bytes, bytes.length + 1));
    char *copy = (char *)table->bytes.data + start;
    if (bytes.length) memcpy(copy, bytes.data, bytes.length);
    copy[bytes.length] = '\0';
    table->bytes.bytes += bytes.length + 1;
    ((string_range *)table->ranges.data)[id] = (string_range){start, table->bytes.bytes};
    return WH_OK;
}

wh_span wh_token_table_get(const wh_token_table *table, int32_t id) {
    const string_range *ranges = table->ranges.data;
    if (id < 0 || id >= wh_token_table_end(table) || !ranges[id].end) return (wh_span){0};
    return wh_span_slice(wh_list_span(&table->bytes), ranges[id].start, ranges[id].end - 1);
}

void wh_token_table_free(wh_token_table *table) {
    free(table->ranges.data);
    free(table->bytes.data);
}

/* ---- Ids by text ---- */

/* Of a hash table with open addressing, which is at most half full. */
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

/* A token that is listed again takes its later id, and its earlier listing is superseded. */
static wh_status index_tokens(wh_vocabulary *vocabulary, const wh_tokenizer_json *source,
                              bool *superseded) {
    const wh_listed_token *tokens = source->tokens.data;
    size_t count = source->tokens.bytes / sizeof *tokens, first = tokens->start;
    for (vocabulary->slot_count = 2; vocabulary->slot_count < 2 * count;)
        vocabulary->slot_count *= 2;
    vocabulary->slots = wh_calloc(vocabulary->slot_count, sizeof(slot), "the vocabulary");
    vocabulary->keys = wh_calloc(tokens[count - 1].end - first, 1, "the vocabulary");
    if (!vocabulary->slots || !vocabulary->keys) return WH_NO_MEMORY;
    memcpy(vocabulary->keys, (char *)source->texts.data + first, tokens[count - 1].end - first);
    for (size_t i = count; i-- > 0;) {
        wh_span text = wh_listed_text(source, tokens[i].start, tokens[i].end);
        uint32_t hash = hash_of(text);
        slot *found = find_slot(vocabulary, text, hash);
        superseded[i] = found->hash != 0;
        if (superseded[i]) continue;
        *found = (slot){hash, {tokens[i].start - first, tokens[i].end - first, tokens[i].id}};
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

wh_status wh_vocabulary_load(wh_vocabulary *vocabulary, const wh_tokenizer_json *source) {
    const wh_listed_token *tokens = source->tokens.data;
    size_t count = source->tokens.bytes / sizeof *tokens;
    const json_t *model = json_object_get(source->settings, "model");
    if (!count || !json_is_object(json_object_get(model, "vocab")))
        return WH_FAIL(WH_CORRUPT, "the model needs a vocab that maps tokens to ids");
    bool *superseded = wh_calloc(count, sizeof *superseded, "the vocabulary");
    wh_status status = superseded ? index_tokens(vocabulary, source, superseded) : WH_NO_MEMORY;
    for (size_t i = 0; i < count && status == WH_OK; i++)
        if (!superseded[i])
            status = set_text(vocabulary, wh_listed_text(source, tokens[i].start, tokens[i].end),
                              tokens[i].id);
    free(superseded);
    return status;
}

void wh_vocabulary_free(wh_vocabulary *vocabulary) {
    free(vocabulary->slots);
    free(vocabulary->keys);
    wh_token_table_free(&vocabulary->texts);
    free(vocabulary->roles.data);
}
