/* Takes the decoders that can stream: ByteLevel alone, or SentencePiece's in their usual order. */
#include "tokenizer/readings.h"

#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "tokenizer/alphabet.h"
#include "tokenizer/passage.h"

/* In the order in which they may come. Only the first repeats. */
typedef enum step { REPLACE, BYTE_FALLBACK, FUSE, STRIP, BYTE_LEVEL, STEPS } step;

typedef struct loader {
    wh_readings *readings;
    int counts[STEPS];
    struct rewrite {
        wh_replacement replacement;
        bool drops_in_opening; /* a text's first token gets nothing in the pattern's place */
    } rewrites[WH_MAX_REWRITES];
    bool has_openings;
    wh_draft drafts[2];
} loader;

static bool has_any(const loader *l, step first) {
    for (int s = first; s < STEPS; s++)
        if (l->counts[s]) return true;
    return false;
}

static wh_status add_step(loader *l, step next, const char *name) {
    step rival = next == BYTE_LEVEL ? REPLACE : next == REPLACE ? BYTE_FALLBACK : next;
    if (has_any(l, rival) || (next == STRIP && !l->counts[FUSE]))
        return WH_FAIL(WH_UNSUPPORTED,
                       "the decoder %s is not supported in this place: ByteLevel stands alone, and "
                       "the order is Replace or Metaspace, ByteFallback, Fuse, Strip after Fuse",
                       name);
    if (l->counts[next] == WH_MAX_REWRITES)
        return WH_FAIL(WH_UNSUPPORTED, "the decoder has more than %d replacements",
                       WH_MAX_REWRITES);
    l->counts[next]++;
    return WH_OK;
}

static wh_status load_replace(void *owner, json_t *json) {
    loader *l = owner;
    WH_TRY(add_step(l, REPLACE, "Replace"));
    return wh_replacement_read(json, &l->rewrites[l->counts[REPLACE] - 1].replacement);
}

static wh_status load_metaspace(void *owner, json_t *json) {
    loader *l = owner;
    wh_metaspace metaspace;
    WH_TRY(add_step(l, REPLACE, "Metaspace"));
    WH_TRY(wh_metaspace_read(json, &metaspace));
    bool drops = metaspace.prefix != WH_PREFIX_NEVER;
    l->rewrites[l->counts[REPLACE] - 1] = (struct rewrite){{metaspace.space, {" ", 1}}, drops};
    l->has_openings |= drops;
    return WH_OK;
}

static wh_status load_byte_fallback(void *l, json_t *json) {
    (void)json;
    return add_step(l, BYTE_FALLBACK, "ByteFallback");
}

static wh_status load_fuse(void *l, json_t *json) {
    (void)json;
    return add_step(l, FUSE, "Fuse");
}

static wh_status load_strip(void *owner, json_t *json) {
    loader *l = owner;
    int stop;
    WH_TRY(add_step(l, STRIP, "Strip"));
    WH_TRY(wh_fields_read(json, "Strip", "{s:i, s:i}", "start", &l->readings->strip_count, "stop",
                          &stop));
    if (stop) return WH_FAIL(WH_UNSUPPORTED, "the decoder Strip with a stop is not supported");
    return wh_character_read(json, "Strip", "content", &l->readings->stripped);
}

static wh_status load_byte_level(void *l, json_t *json) {
    (void)json;
    return add_step(l, BYTE_LEVEL, "ByteLevel");
}

/* For a token such as <0x0A>. */
static bool read_byte_token(wh_span text, char *byte) {
    if (text.length != 6 || memcmp(text.data, "<0x", 3) != 0 || text.data[5] != '>' ||
        strspn(text.data + 3, "0123456789ABCDEFabcdef") != 2)
        return false;
    *byte = (char)strtol(text.data + 3, NULL, 16);
    return true;
}

static wh_status read_token(loader *l, int32_t id, wh_span text, bool opening) {
    wh_token_table *table = opening ? &l->readings->opening_bytes : &l->readings->bytes;
    if (l->counts[BYTE_LEVEL]) {
        wh_list *bytes = &l->drafts[0].text;
        WH_TRY(wh_list_reserve(bytes, text.length));
        text = (wh_span){bytes->data, wh_alphabet_read(text, bytes->data)};
    }
    for (int i = 0; i < l->counts[REPLACE]; i++) {
        const wh_replacement *r = &l->rewrites[i].replacement;
        wh_span to =
            opening && l->rewrites[i].drops_in_opening ? (wh_span){0} : wh_short_span(&r->to);
        wh_draft *draft = &l->drafts[i % 2];
        wh_draft_clear(draft);
        WH_TRY(wh_draft_replace(draft, (wh_passage){text}, wh_short_span(&r->from), to));
        text = wh_list_span(&draft->text);
    }
    char byte;
    if (l->counts[BYTE_FALLBACK] && read_byte_token(text, &byte)) text = (wh_span){&byte, 1};
    return wh_token_table_set(table, id, text);
}

static wh_status load(loader *l, json_t *file, const wh_token_table *texts) {
    static const wh_stage_type types[] = {
        {"ByteLevel", load_byte_level},       {"Replace", load_replace},
        {"Metaspace", load_metaspace},        {"Fuse", load_fuse},
        {"ByteFallback", load_byte_fallback}, {"Strip", load_strip},
    };
    static const wh_part part = {"decoder", "decoders", types, WH_COUNT(types)};
    if (!wh_field_is_set(json_object_get(file, part.key)))
        return WH_FAIL(WH_UNSUPPORTED, "a tokenizer without a decoder is not supported");
    WH_TRY(wh_part_load(&part, file, l));
    for (int32_t id = 0; id < wh_token_table_end(texts); id++) {
        wh_span text = wh_token_table_get(texts, id);
        if (!text.data) continue;
        WH_TRY(read_token(l, id, text, false));
        if (l->has_openings) WH_TRY(read_token(l, id, text, true));
    }
    return WH_OK;
}

wh_status wh_readings_load(wh_readings *readings, json_t *file, const wh_token_table *texts) {
    loader l = {.readings = readings};
    wh_status status = load(&l, file, texts);
    for (size_t i = 0; i < WH_COUNT(l.drafts); i++) wh_draft_free(&l.drafts[i]);
    return status;
}

void wh_readings_free(wh_readings *readings) {
    wh_token_table_free(&readings->bytes);
    wh_token_table_free(&readings->opening_bytes);
}
