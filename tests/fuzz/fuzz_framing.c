/* The input is a connection's bytes: the strings of a JSON list, joined, or else the input itself.
 * However the bytes are cut up, the same requests must come out, and each must end where a plain
 * reading of RFC 9112 ends it. */
#include <stdlib.h>

#include "fuzz.h"
#include "server/framing.h"

enum { MAX_BODY_BYTES = 1 << 16 };

/* The value of the only such header before `end`, or NULL. */
static const char *find_header(const char *head, const char *end, const char *start) {
    const char *found = strcasestr(head, start);
    if (!found || found >= end) return NULL;
    const char *second = strcasestr(found + 1, start);
    CHECK(!second || second >= end);
    return found + strlen(start);
}

static const char *after(const char *text, const char *end, const char *mark) {
    const char *found = memmem(text, end - text, mark, strlen(mark));
    CHECK(found);
    return found + strlen(mark);
}

/* The bytes from `head` to `end` were accepted as `request`. */
static void check_request(const char *head, const char *end, const http_request *request) {
    head += strspn(head, "\r\n");
    const char *at = after(head, end, "\r\n\r\n"), *headers_end = at - 2;
    const char *length = find_header(head, headers_end, "\r\ncontent-length:");
    bool chunked = find_header(head, headers_end, "\r\ntransfer-encoding:");
    CHECK(find_header(head, headers_end, "\r\nhost:") || request->is_http_1_0);
    CHECK(request->path && !(length && chunked));
    wh_list body = {0};
    size_t size = length ? strtoull(length, NULL, 10) : 0;
    CHECK(wh_list_append(&body, at, size) == WH_OK);
    at += size;
    while (chunked && (size = strtoull(at, NULL, 16))) {
        at = after(at, end, "\r\n");
        CHECK(wh_list_append(&body, at, size) == WH_OK && memcmp(at + size, "\r\n", 2) == 0);
        at += size + 2;
    }
    CHECK((chunked ? after(at, end, "\r\n\r\n") : at) == end && body.bytes == request->body.bytes);
    CHECK(!body.bytes || memcmp(body.data, request->body.data, body.bytes) == 0);
    free(body.data);
}

typedef struct framed {
    size_t bytes; /* of the complete requests */
    bool refused;
} framed;

static framed read_in_pieces(wh_span text, size_t piece) {
    struct evbuffer *input = evbuffer_new();
    http_framing f = {0};
    framing_restart(&f);
    framed result = {0};
    for (size_t given = 0; !result.refused;) {
        framing_event event;
        result.refused =
            !ACCEPTS(framing_read(&f, input, &event)) || f.request.length > MAX_BODY_BYTES;
        if (result.refused) break;
        if (event == FRAMING_COMPLETE) {
            size_t end = given - evbuffer_get_length(input);
            check_request(text.data + result.bytes, text.data + end, &f.request);
            result.bytes = end;
            framing_restart(&f);
        } else if (event == FRAMING_NONE) {
            if (given == text.length) break;
            if (piece > text.length - given) piece = text.length - given;
            CHECK(evbuffer_add(input, text.data + given, piece) == 0);
            given += piece;
        }
    }
    framing_restart(&f);
    evbuffer_free(input);
    return result;
}

static bool run(wh_span bytes, json_t *document) {
    wh_list text = {0};
    if (!json_is_array(document)) CHECK(wh_list_append(&text, bytes.data, bytes.length) == WH_OK);
    for (size_t i = 0; i < json_array_size(document); i++) {
        wh_list part = fuzz_text(json_array_get(document, i));
        CHECK(wh_list_append(&text, part.data, part.bytes) == WH_OK);
        free(part.data);
    }
    CHECK(wh_list_append(&text, "", 1) == WH_OK);
    wh_span all = {text.data, text.bytes - 1};
    framed whole = read_in_pieces(all, SIZE_MAX);
    for (size_t piece = 1; piece < 16; piece += 6) {
        framed cut = read_in_pieces(all, piece);
        CHECK(cut.bytes == whole.bytes && cut.refused == whole.refused);
    }
    free(text.data);
    return whole.bytes == all.length;
}

const fuzz_target target = {SEEDS, WORDS, 10000, NULL, run};
