/* Decodes an answer, and holds back what may be the start of a stop string. */
#include "engine/answer_text.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "text/utf8.h"

struct wh_answer_text {
    const wh_request_desc *request;
    wh_decoder *decoder;
    wh_list bytes; /* what the latest event has, and then what is held back */
    size_t given;
};

wh_status wh_check_stop_strings(const wh_request_desc *request) {
    WH_TRY(wh_check_range("stop_string_count", request->stop_string_count, 0, WH_MAX_STOPS));
    for (int i = 0; i < request->stop_string_count; i++) {
        const char *stop = request->stop_strings ? request->stop_strings[i] : NULL;
        if (!stop) return WH_FAIL(WH_INVALID, "stop_strings: one is NULL");
        size_t length = strlen(stop);
        WH_TRY(wh_check_range("stop_strings: a length", (int64_t)length, 1, WH_MAX_STOP_BYTES));
        if (wh_utf8_valid_length((wh_span){stop, length}) < length)
            return WH_FAIL(WH_INVALID, "stop_strings: one is not UTF-8");
    }
    return WH_OK;
}

wh_status wh_answer_text_create(const wh_tokenizer *tokenizer, const wh_request_desc *request,
                                wh_answer_text **text) {
    wh_answer_text *made = wh_calloc(1, sizeof *made, "an answer's text");
    wh_status status = made ? wh_decoder_create(tokenizer, &made->decoder) : WH_NO_MEMORY;
    if (status != WH_OK) {
        free(made);
        return status;
    }
    if (!request->chat_reply) wh_decoder_continue(made->decoder);
    made->request = request;
    *text = made;
    return WH_OK;
}

void wh_answer_text_destroy(wh_answer_text *text) {
    if (!text) return;
    wh_decoder_destroy(text->decoder);
    free(text->bytes.data);
    free(text);
}

/* Both of these give the text's length if they find nothing. */

static size_t find_stop(const wh_request_desc *request, wh_span text) {
    size_t first = text.length;
    for (int i = 0; i < request->stop_string_count; i++) {
        const char *stop = request->stop_strings[i];
        const char *found = memmem(text.data, text.length, stop, strlen(stop));
        if (found) first = wh_min((int64_t)first, found - text.data);
    }
    return first;
}

static size_t find_cut_stop(const wh_request_desc *request, wh_span text) {
    for (size_t start = 0; start < text.length; start++) {
        size_t length = text.length - start;
        for (int i = 0; i < request->stop_string_count; i++) {
            const char *stop = request->stop_strings[i];
            if (stop[0] == text.data[start] && strnlen(stop, length) == length &&
                memcmp(stop, text.data + start, length) == 0)
                return start;
        }
    }
    return text.length;
}

static wh_status decode(wh_answer_text *text, const wh_event *event) {
    const char *piece = "";
    size_t length = 0;
    if (event->finish != WH_FINISH_STOP_ID)
        WH_TRY(wh_decoder_push(text->decoder, event->token.id, &piece, &length));
    WH_TRY(wh_list_append(&text->bytes, piece, length));
    if (!event->finish) return WH_OK;
    wh_decoder_finish(text->decoder, &piece, &length);
    return wh_list_append(&text->bytes, piece, length);
}

wh_status wh_answer_text_push(wh_answer_text *text, wh_event *event) {
    if (text->given) {
        text->bytes.bytes -= text->given;
        memmove(text->bytes.data, (char *)text->bytes.data + text->given, text->bytes.bytes);
    }
    WH_TRY(decode(text, event));
    wh_span pending = wh_list_span(&text->bytes);
    text->given = find_stop(text->request, pending);
    if (text->given < pending.length) event->finish = WH_FINISH_STOP_STRING;
    if (!event->finish) text->given = find_cut_stop(text->request, pending);
    event->text = pending.data;
    event->text_bytes = text->given;
    return WH_OK;
}
