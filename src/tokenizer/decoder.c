/* Streams tokens' bytes as whole UTF-8. */
#include "tokenizer/tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tokenizer/text.h"

static const char replacement[] = WH_UTF8_REPLACEMENT;
enum { REPLACEMENT_BYTES = sizeof replacement - 1 };

struct wh_decoder {
    const wh_readings *readings;
    bool begun;      /* the next token is not a text's first */
    int strips_left; /* characters that the text may still lose from its start */
    wh_list pending; /* between calls, the start of a character */
    wh_buffer text;
};

static void restart(wh_decoder *decoder) {
    decoder->begun = false;
    decoder->strips_left = decoder->readings->strip_count;
    decoder->pending.bytes = 0;
}

wh_status wh_decoder_create(const wh_tokenizer *tokenizer, wh_decoder **decoder) {
    WH_REQUIRE(tokenizer);
    WH_REQUIRE(decoder);
    wh_decoder *created = wh_calloc(1, sizeof *created, "a decoder");
    if (!created) return WH_NO_MEMORY;
    created->readings = &tokenizer->readings;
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
    wh_span stripped = wh_short_span(&decoder->readings->stripped);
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
    if (!decoder->begun) bytes = wh_token_table_get(&decoder->readings->opening_bytes, id);
    if (!bytes.data) bytes = wh_token_table_get(&decoder->readings->bytes, id);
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
