/* Streams tokens' bytes as whole UTF-8. */
#include "writehead/tokenizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/utf8.h"

static const char replacement[] = "\xEF\xBF\xBD";
enum { REPLACEMENT_BYTES = sizeof replacement - 1 };

struct wh_decoder {
    const wh_tokenizer *tokenizer;
    wh_list pending; /* between calls, the start of a character */
    wh_buffer text;
};

wh_status wh_decoder_create(const wh_tokenizer *tokenizer, wh_decoder **decoder) {
    WH_REQUIRE(tokenizer);
    WH_REQUIRE(decoder);
    wh_decoder *created = wh_calloc(1, sizeof *created, "a decoder");
    if (!created) return WH_NO_MEMORY;
    created->tokenizer = tokenizer;
    *decoder = created;
    return WH_OK;
}

void wh_decoder_destroy(wh_decoder *decoder) {
    if (!decoder) return;
    free(decoder->pending.data);
    wh_buffer_free(&decoder->text);
    free(decoder);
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

wh_status wh_decoder_push(wh_decoder *decoder, int32_t id, const char **text, size_t *length) {
    WH_REQUIRE(decoder);
    WH_REQUIRE(text);
    WH_REQUIRE(length);
    size_t count;
    const char *bytes = wh_tokenizer_bytes(decoder->tokenizer, id, &count);
    if (!bytes) return WH_FAIL(WH_INVALID, "the tokenizer has no token with the id %d", id);
    size_t most = (decoder->pending.bytes + count) * REPLACEMENT_BYTES + 1;
    WH_TRY(wh_buffer_reserve(&decoder->text, most, "decoded text"));
    WH_TRY(wh_list_append(&decoder->pending, bytes, count));
    *length = drain(&decoder->pending, decoder->text.data);
    *text = decoder->text.data;
    return WH_OK;
}

void wh_decoder_finish(wh_decoder *decoder, const char **text, size_t *length) {
    *text = decoder->pending.bytes ? replacement : "";
    *length = strlen(*text);
    decoder->pending.bytes = 0;
}
