/* Turns ids into text. It takes the decoders that can stream: ByteLevel alone, or SentencePiece's
 * stages in their usual order. */
#include <stdlib.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "tokenizer/tokenizer.h"

/* ---- The tables ---- */

/* In the order in which they may come. Only the first repeats. */
typedef enum decoder_stage { REPLACE, BYTE_FALLBACK, FUSE, STRIP, BYTE_LEVEL } decoder_stage;
static const char *const stage_names[] = {"Replace", "ByteFallback", "Fuse", "Strip", "ByteLevel"};

typedef struct table_builder {
    wh_decoder_tables *tables;
    int counts[BYTE_LEVEL + 1];
    struct rewrite {
        wh_replacement replacement;
        bool drops_in_first; /* a text's first token gets nothing in the pattern's place */
    } rewrites[WH_MAX_REWRITES];
    bool first_differs;
    wh_marked_list buffers[2];
} table_builder;

static bool has_any_from(const table_builder *l, decoder_stage first) {
    for (int s = first; s <= BYTE_LEVEL; s++)
        if (l->counts[s]) return true;
    return false;
}

/* Counts a stage, if it may follow the earlier ones. For some types, that is all there is to do. */
static wh_status add_stage(void *owner, json_t *json) {
    table_builder *l = owner;
    const char *name = json_string_value(json_object_get(json, "type"));
    decoder_stage next = REPLACE;
    for (int s = BYTE_FALLBACK; s <= BYTE_LEVEL; s++)
        if (strcmp(name, stage_names[s]) == 0) next = s;
    decoder_stage too_late = next == BYTE_LEVEL ? REPLACE : next == REPLACE ? BYTE_FALLBACK : next;
    if (has_any_from(l, too_late) || (next == STRIP && !l->counts[FUSE]))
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
    table_builder *l = owner;
    WH_TRY(add_stage(l, json));
    return wh_replacement_read(json, &l->rewrites[l->counts[REPLACE] - 1].replacement);
}

static wh_status load_metaspace(void *owner, json_t *json) {
    table_builder *l = owner;
    wh_metaspace metaspace;
    WH_TRY(add_stage(l, json));
    WH_TRY(wh_metaspace_read(json, &metaspace));
    bool drops = metaspace.prefix != WH_PREPEND_NEVER;
    l->rewrites[l->counts[REPLACE] - 1] = (struct rewrite){{metaspace.space, {" ", 1}}, drops};
    l->first_differs |= drops;
    return WH_OK;
}

static wh_status load_strip(void *owner, json_t *json) {
    table_builder *l = owner;
    int stop;
    WH_TRY(add_stage(l, json));
    WH_TRY(wh_fields_read(json, "Strip", "{s:i, s:i}", "start", &l->tables->strip_count, "stop",
                          &stop));
    if (stop) return WH_FAIL(WH_UNSUPPORTED, "the decoder Strip with a stop is not supported");
    return wh_character_read(json, "Strip", "content", &l->tables->stripped);
}

/* For a token such as <0x0A>. */
static bool read_byte_token(wh_span text, char *byte) {
    if (text.length != 6 || memcmp(text.data, "<0x", 3) != 0 || text.data[5] != '>' ||
        strspn(text.data + 3, "0123456789ABCDEFabcdef") != 2)
        return false;
    *byte = (char)strtol(text.data + 3, NULL, 16);
    return true;
}

static wh_status decode_token(table_builder *l, int32_t id, wh_span text, bool is_first) {
    wh_token_table *table = is_first ? &l->tables->first_bytes : &l->tables->bytes;
    if (l->counts[BYTE_LEVEL]) {
        wh_list *bytes = &l->buffers[0].text;
        WH_TRY(wh_list_reserve(bytes, text.length));
        text = (wh_span){bytes->data, wh_byte_level_decode(text, bytes->data)};
    }
    for (int i = 0; i < l->counts[REPLACE]; i++) {
        const wh_replacement *r = &l->rewrites[i].replacement;
        wh_span to =
            is_first && l->rewrites[i].drops_in_first ? (wh_span){0} : wh_short_span(&r->to);
        wh_marked_list *out = &l->buffers[i % 2];
        wh_marked_clear(out);
        WH_TRY(wh_marked_replace(out, (wh_marked_text){text}, wh_short_span(&r->from), to));
        text = wh_list_span(&out->text);
    }
    char byte;
    if (l->counts[BYTE_FALLBACK] && read_byte_token(text, &byte)) text = (wh_span){&byte, 1};
    return wh_token_table_set(table, id, text);
}

static wh_status load(table_builder *l, json_t *file, const wh_token_table *texts) {
    static const wh_stage_type types[] = {
        {"ByteLevel", add_stage},
        {"Replace", load_replace},
        {"Metaspace", load_metaspace},
        {"Fuse", add_stage},
        {"ByteFallback", add_stage},
        {"Strip", load_strip},
        {0},
    };
    if (!wh_field_is_set(json_object_get(file, "decoder")))
        return WH_FAIL(WH_UNSUPPORTED, "a tokenizer without a decoder is not supported");
    WH_TRY(wh_component_load(file, "decoder", "decoders", types, l));
    for (int32_t id = 0; id < wh_token_table_end(texts); id++) {
        wh_span text = wh_token_table_get(texts, id);
        if (!text.data) continue;
        WH_TRY(decode_token(l, id, text, false));
        if (l->first_differs) WH_TRY(decode_token(l, id, text, true));
    }
    return WH_OK;
}

wh_status wh_decoder_tables_load(wh_decoder_tables *tables, json_t *file,
                                 const wh_token_table *texts) {
    table_builder l = {.tables = tables};
    wh_status status = load(&l, file, texts);
    for (size_t i = 0; i < WH_COUNT(l.buffers); i++) wh_marked_free(&l.buffers[i]);
    return status;
}

/* ---- Streaming whole UTF-8 ---- */

static const char replacement[] = WH_UTF8_REPLACEMENT;
enum { REPLACEMENT_BYTES = sizeof replacement - 1 };

struct wh_decoder {
    const wh_decoder_tables *tables;
    bool begun;      /* the next token is not a text's first */
    int strips_left; /* characters that the text may still lose from its start */
    wh_list pending; /* between calls, the start of a character */
    wh_buffer text;
};

static void restart(wh_decoder *decoder) {
    decoder->begun = false;
    decoder->strips_left = decoder->tables->strip_count;
    decoder->pending.bytes = 0;
}

wh_status wh_decoder_create(const wh_tokenizer *tokenizer, wh_decoder **decoder) {
    WH_REQUIRE(tokenizer);
    WH_REQUIRE(decoder);
    wh_decoder *created = wh_calloc(1, sizeof *created, "a decoder");
    if (!created) return WH_NO_MEMORY;
    created->tables = &tokenizer->decoder;
    restart(created);
    *decoder = created;
    return WH_OK;
}

void wh_decoder_destroy(wh_decoder *decoder) {
    if (!decoder) return;
    free(decoder->pending.data);
    wh_buffer_free(&decoder->text);
    free(decoder);
}

void wh_decoder_continue(wh_decoder *decoder) {
    decoder->begun = true;
    decoder->strips_left = 0;
}

/* Moves all but a cut character from pending to text, and returns the length written. */
static size_t drain(wh_list *pending, char *text) {
    wh_span rest = wh_list_span(pending);
    size_t written = 0, length;
    for (wh_utf8_form form; rest.length && (form = wh_utf8_scan(rest, &length)) != WH_UTF8_CUT;) {
        wh_span piece = form == WH_UTF8_WHOLE ? (wh_span){rest.data, length}
                                              : (wh_span){replacement, REPLACEMENT_BYTES};
        memcpy(text + written, piece.data, piece.length);
        written += piece.length;
        rest = wh_span_slice(rest, length, rest.length);
    }
    text[written] = '\0';
    memmove(pending->data, rest.data, rest.length);
    pending->bytes = rest.length;
    return written;
}

static wh_span strip_start(wh_decoder *decoder, wh_span text) {
    wh_span stripped = wh_short_span(&decoder->tables->stripped);
    for (; decoder->strips_left > 0 && wh_span_starts_with(text, stripped); decoder->strips_left--)
        text = wh_span_slice(text, stripped.length, text.length);
    if (text.length) decoder->strips_left = 0;
    return text;
}

wh_status wh_decoder_push(wh_decoder *decoder, int32_t id, const char **text, size_t *length) {
    WH_REQUIRE(decoder);
    WH_REQUIRE(text);
    WH_REQUIRE(length);
    wh_span bytes = {0};
    if (!decoder->begun) bytes = wh_token_table_get(&decoder->tables->first_bytes, id);
    if (!bytes.data) bytes = wh_token_table_get(&decoder->tables->bytes, id);
    if (!bytes.data) return WH_FAIL(WH_INVALID, "the tokenizer has no token with the id %d", id);
    size_t most = (decoder->pending.bytes + bytes.length) * REPLACEMENT_BYTES + 1;
    WH_TRY(wh_buffer_reserve(&decoder->text, most, "decoded text"));
    WH_TRY(wh_list_append(&decoder->pending, bytes.data, bytes.length));
    wh_span piece = {decoder->text.data, drain(&decoder->pending, decoder->text.data)};
    piece = strip_start(decoder, piece);
    decoder->begun = true;
    *text = piece.data;
    *length = piece.length;
    return WH_OK;
}

void wh_decoder_finish(wh_decoder *decoder, const char **text, size_t *length) {
    *text = decoder->pending.bytes ? replacement : "";
    *length = strlen(*text);
    restart(decoder);
}
