/* Extends a tokenizer.json's added_tokens as AutoTokenizer does: first with the tokens that the
 * checkpoint's other files number, in the order of those numbers, and then with the special tokens
 * that are still missing. A token that is listed again keeps its id, and takes the new flags. */
#include <stdlib.h>

#include "tokenizer/config.h"
#include "tokenizer/json.h"

typedef struct merger {
    const wh_tokenizer_config *config;
    json_t *list; /* added_tokens */
    bool takes_defaults;
    /* Sets of tokens, as objects whose keys are the contents. */
    json_t *listed, *named, *extra, *control;
    json_t *owned; /* a list that keeps the tokens of by_id alive */
    wh_list by_id; /* of json_t *: the token that has each id, or NULL */
    int32_t lowest_id;
} merger;

static wh_status include(json_t *set, const json_t *token) {
    wh_span text = wh_field_span(wh_token_content(token));
    return wh_check_json_memory(text.data &&
                                json_object_setn(set, text.data, text.length, json_true()));
}

static bool holds(const json_t *set, const json_t *token) {
    wh_span text = wh_field_span(wh_token_content(token));
    return text.data && json_object_getn(set, text.data, text.length);
}

static bool flag(const json_t *token, const char *name) {
    return json_is_true(json_object_get(token, name));
}

/* Absent flags get the defaults of tokenizers' AddedToken. A token with a name is special. */
static wh_status append(merger *m, const json_t *token) {
    if (!wh_token_content(token) || (flag(token, "default") && !m->takes_defaults)) return WH_OK;
    bool special = flag(token, "special") || holds(m->named, token);
    bool normalized = json_object_get(token, "normalized") ? flag(token, "normalized") : !special;
    json_t *entry =
        json_pack("{sO sb sb sb sb sb}", "content", wh_token_content(token), "single_word",
                  flag(token, "single_word"), "lstrip", flag(token, "lstrip"), "rstrip",
                  flag(token, "rstrip"), "normalized", normalized, "special", special);
    return wh_check_json_memory(json_array_append_new(m->list, entry));
}

/* ---- Numbered tokens ---- */

/* Takes the token, where NULL stands for a lack of memory. It replaces any other with this id. */
static wh_status set_id(merger *m, int32_t id, json_t *token) {
    WH_TRY(wh_check_json_memory(json_array_append_new(m->owned, token)));
    WH_TRY(wh_list_pad(&m->by_id, (id + 1) * sizeof(json_t *)));
    ((json_t **)m->by_id.data)[id] = token;
    if (id < m->lowest_id) m->lowest_id = id;
    return WH_OK;
}

static wh_status read_decoder(merger *m) {
    wh_config decoder;
    WH_TRY(wh_config_section(&m->config->file, "added_tokens_decoder", &decoder));
    const char *key;
    json_t *token;
    json_object_foreach(decoder.object, key, token) {
        char *end;
        long id = strtol(key, &end, 10);
        if (end == key || *end || id < 0 || id > WH_MAX_ID ||
            !json_is_string(json_object_get(token, "content")))
            return wh_config_refuse(&decoder, WH_CORRUPT, key,
                                    "added_tokens_decoder must map ids to objects with a content");
        WH_TRY(set_id(m, (int32_t)id, json_incref(token)));
    }
    return WH_OK;
}

/* added_tokens.json has no flags, so tokenizer.json's own entry for an id comes later, and wins. */
static wh_status read_older_files(merger *m) {
    const char *content;
    json_t *value;
    json_object_foreach(m->config->added.object, content, value) {
        int32_t id = wh_id_from_json(value);
        if (id == WH_NO_ID)
            return wh_config_refuse(&m->config->added, WH_CORRUPT, content, "it must be an id");
        bool special = json_object_get(m->extra, content) != NULL;
        WH_TRY(set_id(m, id, json_pack("{ss sb}", "content", content, "special", special)));
    }
    for (size_t i = 0; i < json_array_size(m->list); i++) {
        json_t *token = json_array_get(m->list, i);
        int32_t id = wh_id_from_json(json_object_get(token, "id"));
        if (id != WH_NO_ID) WH_TRY(set_id(m, id, json_incref(token)));
    }
    return WH_OK;
}

/* ---- The whole list ---- */

/* With sanitize_control_tokens, these stay text in a message, as special tokens always do here. */
static wh_status mark_control_tokens(merger *m) {
    const wh_config *file = &m->config->file;
    if (!flag(file->object, "sanitize_control_tokens")) return WH_OK;
    size_t i;
    json_t *token;
    json_array_foreach(wh_config_get(file, "chat_control_tokens"), i, token) {
        WH_TRY(include(m->control, token));
    }
    json_array_foreach(m->list, i, token) {
        if (json_is_object(token) && holds(m->control, token))
            WH_TRY(wh_check_json_memory(json_object_set(token, "control", json_true())));
    }
    return WH_OK;
}

static wh_status merge(merger *m) {
    const wh_tokenizer_config *c = m->config;
    const char *name;
    size_t i;
    json_t *token;
    json_object_foreach(c->named, name, token) WH_TRY(include(m->named, token));
    json_array_foreach(c->extra, i, token) WH_TRY(include(m->extra, token));
    WH_TRY(wh_config_get(&c->file, "added_tokens_decoder") ? read_decoder(m) : read_older_files(m));
    for (i = m->lowest_id; i < m->by_id.bytes / sizeof(json_t *); i++)
        if ((token = ((json_t **)m->by_id.data)[i])) WH_TRY(append(m, token));
    json_array_foreach(m->list, i, token) WH_TRY(include(m->listed, token));
    json_object_foreach(c->named, name, token) {
        if (!holds(m->listed, token)) WH_TRY(append(m, token));
    }
    json_array_foreach(c->extra, i, token) {
        if (!holds(m->listed, token)) WH_TRY(append(m, token));
    }
    return mark_control_tokens(m);
}

wh_status wh_amend_added_tokens(const wh_tokenizer_config *config, bool defaults,
                                json_t *settings) {
    static const char key[] = "added_tokens";
    if (!wh_field_is_set(json_object_get(settings, key)))
        WH_TRY(wh_check_json_memory(json_object_set_new(settings, key, json_array())));
    json_t *list = json_object_get(settings, key);
    if (!json_is_array(list)) return WH_OK; /* the tokenizer refuses it */
    merger m = {config,        list,          defaults,     json_object(),         json_object(),
                json_object(), json_object(), json_array(), .lowest_id = WH_MAX_ID};
    wh_status status = merge(&m);
    free(m.by_id.data);
    json_decref(m.owned);
    json_decref(m.listed);
    json_decref(m.named);
    json_decref(m.extra);
    json_decref(m.control);
    return status;
}
