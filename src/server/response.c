/* HTTP/1.1's responses. A client of HTTP/1.0 knows no chunks, so only closing can end its stream.
 */
#include "server/response.h"

#include <event2/util.h>

#include "server/json_text.h"

response response_to(const http_request *request) {
    return (response){request->method == HTTP_HEAD, request->is_http_1_0, !request->keep_alive};
}

bool response_continue(struct evbuffer *output) {
    return json_text_put(output, "HTTP/1.1 100 Continue\r\n\r\n");
}

/* All of the head but the body's framing and the empty line. */
static bool put_head(const response *r, struct evbuffer *output, problem kind,
                     const char *headers) {
    const problem_info *info = problem_get_info(kind);
    const char *connection = r->closes        ? "Connection: close\r\n"
                             : r->to_http_1_0 ? "Connection: keep-alive\r\n"
                                              : "";
    char date[32];
    evutil_date_rfc1123(date, sizeof date, NULL);
    return evbuffer_add_printf(output,
                               "HTTP/1.1 %d %s\r\nDate: %s\r\nCache-Control: no-store\r\n%s%s",
                               info->status, info->reason, date, connection, headers) >= 0;
}

static bool put_body(const response *r, struct evbuffer *output, struct evbuffer *body) {
    size_t length = evbuffer_get_length(body);
    if (r->to_head) evbuffer_drain(body, length);
    return evbuffer_add_printf(output, "Content-Length: %zu\r\n\r\n", length) >= 0 &&
           evbuffer_add_buffer(output, body) == 0;
}

bool response_whole(const response *r, struct evbuffer *output, const char *headers,
                    struct evbuffer *body) {
    return put_head(r, output, PROBLEM_NONE, headers) && put_body(r, output, body);
}

bool response_refuse(const response *r, struct evbuffer *output, problem kind,
                     const char *headers) {
    struct evbuffer *body = evbuffer_new();
    if (!body) return false;
    problem_write(body, kind, wh_last_error());
    const char *advice = kind == PROBLEM_KEY ? "WWW-Authenticate: Bearer\r\n"
                         : kind == PROBLEM_QUEUE || kind == PROBLEM_MEMORY ? "Retry-After: 1\r\n"
                                                                           : "";
    bool written = put_head(r, output, kind, headers) &&
                   json_text_put(output, "Content-Type: application/json\r\n") &&
                   json_text_put(output, advice) && put_body(r, output, body);
    evbuffer_free(body);
    return written;
}

bool response_start(response *r, struct evbuffer *output, const char *headers) {
    r->closes |= r->to_http_1_0;
    return put_head(r, output, PROBLEM_NONE, headers) &&
           json_text_put(output, r->to_http_1_0 ? "\r\n" : "Transfer-Encoding: chunked\r\n\r\n");
}

bool response_piece(const response *r, struct evbuffer *output, struct evbuffer *piece) {
    if (r->to_http_1_0) return evbuffer_add_buffer(output, piece) == 0;
    return evbuffer_add_printf(output, "%zx\r\n", evbuffer_get_length(piece)) >= 0 &&
           evbuffer_add_buffer(output, piece) == 0 && json_text_put(output, "\r\n");
}

bool response_end(const response *r, struct evbuffer *output) {
    return r->to_http_1_0 || json_text_put(output, "0\r\n\r\n");
}
