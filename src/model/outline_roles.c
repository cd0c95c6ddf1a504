/* Works out which layers attend, and how far back, from the many ways in which configs say so. */
#include <string.h>

#include "base/sizes.h"
#include "cache/geometry.h"
#include "model/outline_reader.h"

/* ---- Configs that spell the roles out ---- */

static const struct {
    wh_role role;
    const char *const *names; /* the first is the one that transformers uses today */
} role_names[] = {
    {WH_ROLE_FULL, WH_KEYS("full_attention", "attention", "global", "indexed_attention",
                           "deepseek_sparse_attention")},
    {WH_ROLE_SLIDING, WH_KEYS("sliding_attention", "local")},
    {WH_ROLE_CHUNKED, WH_KEYS("chunked_attention")},
    {WH_ROLE_RECURRENT, WH_KEYS("linear_attention", "mamba", "conv", "recurrent")},
    {WH_ROLE_HYBRID, WH_KEYS("hybrid")},
    {WH_ROLE_HYBRID_SLIDING, WH_KEYS("hybrid_sliding")},
    {WH_ROLE_CROSS, WH_KEYS("cross_attention")},
    {WH_ROLE_MLP, WH_KEYS("mlp")},
    {WH_ROLE_EXPERTS, WH_KEYS("moe")},
};

static wh_role role_named(const char *name) {
    for (size_t i = 0; i < WH_COUNT(role_names); i++)
        if (wh_is_among(name, role_names[i].names)) return role_names[i].role;
    return WH_ROLE_UNKNOWN;
}

static const char *name_of(wh_role role) {
    for (size_t i = 0; i < WH_COUNT(role_names); i++)
        if (role_names[i].role == role) return role_names[i].names[0];
    return "";
}

/* A key that gives each layer an entry: in a list, or as a letter of a string. */
typedef struct role_list {
    const char *key;
    const char *symbols, *roles; /* letters or digits, and what they stand for. NULL: names */
    bool repeats;                /* it may be shorter than the model */
    bool slides;                 /* its "attention" has a window */
} role_list;

static const role_list role_lists[] = {
    {"layer_types"},
    {"layers_block_type"},
    {"attention_layers"},
    {"block_types", .repeats = true, .slides = true},
    {"hybrid_override_pattern", "*M-E", "FRME"},
    {"sliding_window_pattern", "GL", "FS", .repeats = true},
    {"attn_type_list", "10", "FR"},
    {"hybrid_layer_pattern", "01", "FS"},
};

static size_t entry_count(const json_t *list) {
    return json_is_string(list) ? json_string_length(list) : json_array_size(list);
}

static const role_list *find_role_list(const wh_config *text) {
    for (size_t i = 0; i < WH_COUNT(role_lists); i++) {
        const json_t *list = wh_config_get(text, role_lists[i].key);
        /* A number in place of a pattern is the length of the type's own cycle. */
        if (list && !(role_lists[i].repeats && json_is_number(list))) return &role_lists[i];
    }
    return NULL;
}

int wh_outline_listed_layers(const wh_config *text) {
    const role_list *list = find_role_list(text);
    return list && !list->repeats ? (int)entry_count(wh_config_get(text, list->key)) : 0;
}

static wh_role listed_role(const role_list *format, const json_t *list, size_t index) {
    const json_t *entry = json_array_get(list, index);
    if (!format->symbols) return role_named(json_string_value(entry));
    for (size_t i = 0; format->symbols[i]; i++) {
        bool same = json_is_string(list) ? json_string_value(list)[index] == format->symbols[i]
                                         : json_is_integer(entry) && json_integer_value(entry) ==
                                                                         format->symbols[i] - '0';
        if (same) return format->roles[i];
    }
    return WH_ROLE_UNKNOWN;
}

static wh_status read_role_list(const wh_outline_reader *reader, const role_list *format,
                                char *roles) {
    const wh_config *text = reader->text;
    const json_t *list = wh_config_get(text, format->key);
    size_t entries = entry_count(list), count = reader->outline->layer_count;
    /* Layers that predict further tokens may follow the model's own. */
    size_t extra = wh_max(0, json_integer_value(wh_config_get(text, "num_nextn_predict_layers")));
    if (!entries || (!format->repeats && entries != count && entries != count + extra))
        return WH_FAIL(WH_CORRUPT, "%s: %s lists %zu layers, but the model has %zu", text->path,
                       format->key, entries, count);
    for (size_t i = 0; i < count; i++) {
        roles[i] = listed_role(format, list, i % entries);
        if (roles[i] == WH_ROLE_FULL && format->slides) roles[i] = WH_ROLE_SLIDING;
        if (roles[i] != WH_ROLE_UNKNOWN) continue;
        const char *name = json_string_value(json_array_get(list, i % entries));
        return WH_FAIL(WH_UNSUPPORTED,
                       "%s: %s gives layer %zu the type %.80s; its cache is not modelled",
                       text->path, format->key, i, name ? name : "of an unknown symbol");
    }
    return WH_OK;
}

/* ---- Configs that number the layers of one role ---- */

typedef struct index_list {
    const char *section, *key;
    int first; /* the number of the first layer */
    wh_role listed, others;
} index_list;

static const index_list index_lists[] = {
    {NULL, "attn_layer_indices", 0, WH_ROLE_FULL, WH_ROLE_RECURRENT},
    {NULL, "attn_layer_idx", 0, WH_ROLE_FULL, WH_ROLE_RECURRENT},
    {NULL, "full_attn_idxs", 0, WH_ROLE_FULL, WH_ROLE_RECURRENT},
    {"linear_attn_config", "full_attn_layers", 1, WH_ROLE_FULL, WH_ROLE_RECURRENT},
    {NULL, "cross_attention_layers", 0, WH_ROLE_CROSS, WH_ROLE_FULL},
    {NULL, "local_layer_ids", 0, WH_ROLE_SLIDING, WH_ROLE_FULL},
};

static wh_status read_index_list(const wh_config *config, const index_list *format, int count,
                                 char *roles) {
    const json_t *list = wh_config_get(config, format->key);
    bool valid = json_is_array(list);
    memset(roles, format->others, count);
    for (size_t i = 0; valid && i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        json_int_t number = json_integer_value(entry);
        valid = json_is_integer(entry) && number >= format->first && number < count + format->first;
        if (valid) roles[number - format->first] = format->listed;
    }
    if (valid) return WH_OK;
    return wh_config_refuse(config, WH_CORRUPT, format->key,
                            "it must list layers that the model has");
}

/* ---- Configs that leave the roles to a rule ---- */

static void repeat_cycle(const char *cycle, int count, char *roles) {
    const char *bar = strchr(cycle, '|'), *loop = bar ? bar + 1 : cycle;
    int lead = bar ? (int)(bar - cycle) : 0, period = (int)strlen(loop);
    for (int i = 0; i < count; i++) roles[i] = i < lead ? cycle[i] : loop[(i - lead) % period];
}

bool wh_outline_has_rope(const wh_config *text, int layer) {
    const json_t *entry = json_array_get(wh_config_get(text, "no_rope_layers"), layer);
    return !entry || json_is_true(entry) || json_integer_value(entry);
}

static wh_status read_period(const wh_outline_reader *reader, const char *cycle, const char *key,
                             char *roles) {
    int period = (int)strlen(cycle);
    char usual = cycle[0], last = cycle[period - 1];
    size_t count = reader->outline->layer_count, listed = 0;
    if (reader->type->traits & WH_BY_ROPE)
        listed = json_array_size(wh_config_get(reader->text, "no_rope_layers"));
    if (listed && listed < count)
        return wh_config_refuse(reader->text, WH_CORRUPT, "no_rope_layers",
                                "it must have an entry for each layer");
    if (!listed)
        WH_TRY(wh_outline_int(reader->outline, reader->text, key, 1, WH_MAX_TOKENS, &period));
    for (int i = 0; i < (int)count; i++) {
        bool ends_cycle = listed ? !wh_outline_has_rope(reader->text, i) : (i + 1) % period == 0;
        roles[i] = ends_cycle ? last : usual;
    }
    return WH_OK;
}

/* Jamba's rule, which Zamba starts after a few layers of its own. */
static wh_status read_attention_period(const wh_outline_reader *reader, const char *cycle,
                                       char *roles) {
    const char *bar = strchr(cycle, '|'), *loop = bar ? bar + 1 : cycle;
    int lead = bar ? (int)(bar - cycle) : 0, count = reader->outline->layer_count;
    int period = (int)strlen(loop), offset = (int)strspn(loop, "R");
    char attending = loop[offset];
    WH_TRY(wh_outline_int(reader->outline, reader->text, "attn_layer_period", 1, WH_MAX_LAYERS,
                          &period));
    WH_TRY(
        wh_outline_int(reader->outline, reader->text, "attn_layer_offset", 0, period - 1, &offset));
    for (int i = 0; i < count; i++)
        roles[i] = i < lead                        ? cycle[i]
                   : (i - lead) % period == offset ? attending
                                                   : WH_ROLE_RECURRENT;
    return WH_OK;
}

static wh_status assume_cycle(wh_outline *outline, const char *cycle) {
    char words[256] = "";
    for (const char *role = cycle; *role; role++) {
        size_t used = strlen(words);
        snprintf(words + used, sizeof words - used, *role == '|' ? "%sthen " : "%s, ",
                 name_of(*role));
    }
    return wh_outline_assume(outline, "layer_types", json_sprintf("%sand so on", words));
}

static wh_status read_rule(const wh_outline_reader *reader, bool only_chunks, char *roles) {
    const wh_config *text = reader->text;
    const wh_model_type *type = reader->type;
    const char *cycle = type->cycle ? type->cycle : only_chunks ? "C" : "S";
    if (cycle[0] == WH_ROLE_UNKNOWN)
        return wh_config_refuse(text, WH_CORRUPT, "layer_types", "this model_type needs it");
    if (type->period_key) return read_period(reader, cycle, type->period_key, roles);
    if (!type->name && wh_config_get(text, "sliding_window_pattern"))
        return read_period(reader, "SF", "sliding_window_pattern", roles);
    if (!type->name && wh_config_get(text, "full_attention_interval"))
        return read_period(reader, "RF", "full_attention_interval", roles);
    const char *key = wh_config_spelling(text, WH_KEYS("attn_layer_period", "attn_layer_offset"));
    if (wh_config_get(text, key) && (!type->name || cycle[0] == WH_ROLE_RECURRENT))
        return read_attention_period(reader, cycle[1] ? cycle : "RRRRFRRR", roles);
    repeat_cycle(cycle, reader->outline->layer_count, roles);
    return cycle[1] ? assume_cycle(reader->outline, cycle) : WH_OK;
}

static wh_status apply_max_window_layers(const wh_outline_reader *reader, char *roles) {
    const char *key = "max_window_layers";
    unsigned traits = reader->type->traits;
    if (!reader->type->name && wh_config_get(reader->text, key)) traits = WH_FULL_FIRST;
    if (!(traits & (WH_FULL_FIRST | WH_FULL_LAST))) return WH_OK;
    int edge = reader->type->max_window_layers;
    WH_TRY(wh_outline_int(reader->outline, reader->text, key, 0, WH_MAX_TOKENS, &edge));
    for (int i = 0; i < reader->outline->layer_count; i++)
        if (roles[i] == WH_ROLE_SLIDING && (i < edge) == !!(traits & WH_FULL_FIRST))
            roles[i] = WH_ROLE_FULL;
    return WH_OK;
}

static wh_status find_roles(const wh_outline_reader *reader, int sliding, int chunk, char *roles) {
    const role_list *list = find_role_list(reader->text);
    if (list) return read_role_list(reader, list, roles);
    for (size_t i = 0; i < WH_COUNT(index_lists); i++) {
        const index_list *format = &index_lists[i];
        wh_config holder = *reader->text;
        if (format->section) WH_TRY(wh_config_section(reader->text, format->section, &holder));
        if (wh_config_get(&holder, format->key))
            return read_index_list(&holder, format, reader->outline->layer_count, roles);
    }
    WH_TRY(read_rule(reader, chunk && !sliding, roles));
    if (!sliding && !chunk) return WH_OK;
    if (reader->type->name && !reader->type->cycle)
        WH_TRY(wh_outline_note(reader->outline,
                               "The config sets a window, which %s does not have by itself. It is "
                               "applied here.",
                               reader->type->name));
    return apply_max_window_layers(reader, roles);
}

/* ---- Windows, and layers that share a cache ---- */

/* A null, 0 or -1 turns a window off. */
static wh_status read_window(const wh_outline_reader *reader, const wh_config *config,
                             const char *key, int fallback, int *window) {
    *window = wh_config_has(config, key) ? 0 : fallback;
    if (*window) return wh_outline_assume(reader->outline, key, json_integer(*window));
    WH_TRY(wh_config_int(config, key, -1, INT32_MAX, window));
    if (*window < 0 || *window > WH_MAX_TOKENS) *window = 0;
    return WH_OK;
}

static wh_status read_windows(const wh_outline_reader *reader, int *sliding, int *chunk) {
    const wh_model_type *type = reader->type;
    const wh_config *text = reader->text;
    bool has_chunks = type->cycle && strchr(type->cycle, WH_ROLE_CHUNKED);
    WH_TRY(read_window(reader, text, "attention_chunk_size", has_chunks ? type->window : 0, chunk));

    wh_config mpt;
    WH_TRY(wh_config_section(text, "attn_config", &mpt));
    if (wh_config_get(&mpt, "sliding_window_size"))
        return read_window(reader, &mpt, "sliding_window_size", 0, sliding);

    const char *key = "sliding_window";
    if (!wh_has_class(type) || (type->traits & WH_OWN_WINDOW_KEY))
        key = wh_config_spelling(
            text, WH_KEYS(key, "sliding_window_size", "attention_window_size", "window_size"));
    bool on = !(type->traits & WH_OPT_IN);
    WH_TRY(wh_config_bool(text, "use_sliding_window", &on));
    if (on) return read_window(reader, text, key, has_chunks ? 0 : type->window, sliding);
    if (wh_config_get(text, "use_sliding_window") || !wh_config_get(text, key)) return WH_OK;
    return wh_outline_assume(reader->outline, "use_sliding_window", json_false());
}

static wh_layer_outline layer_of(wh_role role, int sliding, int chunk) {
    switch (role) {
    case WH_ROLE_SLIDING: return (wh_layer_outline){.window = sliding};
    case WH_ROLE_CHUNKED: return (wh_layer_outline){.window = chunk, .chunked = chunk > 0};
    case WH_ROLE_HYBRID: return (wh_layer_outline){.recurrent = true};
    case WH_ROLE_HYBRID_SLIDING: return (wh_layer_outline){.recurrent = true, .window = sliding};
    case WH_ROLE_RECURRENT: return (wh_layer_outline){WH_LAYER_UNCACHED, .recurrent = true};
    case WH_ROLE_CROSS: return (wh_layer_outline){WH_LAYER_UNCACHED, .cross = true};
    case WH_ROLE_MLP: return (wh_layer_outline){WH_LAYER_UNCACHED};
    case WH_ROLE_EXPERTS: return (wh_layer_outline){WH_LAYER_UNCACHED, .experts = true};
    default: return (wh_layer_outline){WH_LAYER_CACHED};
    }
}

static wh_status read_borrowing(const wh_outline_reader *reader) {
    wh_outline *outline = reader->outline;
    const wh_config *text = reader->text;
    int count = outline->layer_count, last = reader->type->shared_layers, share = 1;
    if (last || wh_config_get(text, "num_kv_shared_layers"))
        WH_TRY(wh_outline_int(outline, text, "num_kv_shared_layers", 0, count - 1, &last));
    if (json_is_true(wh_config_get(text, "use_cla")))
        WH_TRY(wh_outline_int(outline, text, "cla_share_factor", 1, count, &share));
    const json_t *sources = wh_config_get(text, "kv_source_layers");
    if (sources && json_array_size(sources) != (size_t)count)
        return wh_config_refuse(text, WH_CORRUPT, "kv_source_layers",
                                "it must have an entry for each layer");
    for (int i = 0; i < count; i++) {
        bool borrows = i >= count - last || i % share != 0 ||
                       (sources && json_integer_value(json_array_get(sources, i)) != i);
        if (borrows && outline->layers[i].kind == WH_LAYER_CACHED)
            outline->layers[i].kind = WH_LAYER_BORROWED;
    }
    return WH_OK;
}

wh_status wh_outline_read_roles(const wh_outline_reader *reader, char *roles) {
    wh_outline *outline = reader->outline;
    int sliding = 0, chunk = 0;
    WH_TRY(read_windows(reader, &sliding, &chunk));
    WH_TRY(find_roles(reader, sliding, chunk, roles));
    if (reader->type->traits & WH_WIDE_FULL) roles[outline->layer_count - 1] = WH_ROLE_FULL;
    for (int i = 0; i < outline->layer_count; i++)
        outline->layers[i] = layer_of(roles[i], sliding, chunk);
    return read_borrowing(reader);
}
