/* Makes an answer's JSON a piece at a time, so that what waits for a slow client stays compact. */
#include "server/delivery.h"

#include "base/clock.h"
#include "server/events.h"
#include "server/footprint.h"

enum {
    PIECE_BYTES = 64 << 10,
    WHOLE_BYTES = 1 << 20, /* a shorter body is sent in one piece, with its Content-Length */
};

#define STREAM_HEADERS "Content-Type: text/event-stream\r\nX-Accel-Buffering: no\r\n"

static bool claim_memory(delivery *d, size_t more) {
    size_t generated = answer_generated(d->answer) * footprint_of_token(d->request);
    size_t waiting = evbuffer_get_length(d->events) + answer_bytes(d->answer);
    return claim_ask(&d->claim, d->request_bytes + generated + waiting + more);
}

wh_status delivery_open(delivery *d, const request *r, const service *s) {
    d->request = r;
    d->request_bytes = footprint_of_request(r);
    d->events = evbuffer_new();
    d->piece = evbuffer_new();
    if (!d->events || !d->piece) return WH_FAIL(WH_NO_MEMORY, "out of memory for the answer");
    WH_TRY(answer_create(s, r, &d->answer));
    return claim_memory(d, 0) ? WH_OK : WH_NO_MEMORY;
}

void delivery_close(delivery *d) {
    answer_destroy(d->answer);
    if (d->events) evbuffer_free(d->events);
    if (d->piece) evbuffer_free(d->piece);
    d->connection = NULL;
    d->answer = NULL;
    d->events = d->piece = NULL;
    claim_set(&d->claim, 0);
}

void delivery_fail(delivery *d, problem kind) {
    if (!d->started) {
        http_refuse(d->connection, kind, "");
    } else if (d->midway) {
        http_abort(d->connection, kind);
    } else {
        evbuffer_drain(d->piece, evbuffer_get_length(d->piece));
        evbuffer_add_printf(d->piece, "data: ");
        problem_write(d->piece, kind, wh_last_error());
        evbuffer_add_printf(d->piece, "\n\n");
        http_send(d->connection, d->piece);
        http_end(d->connection, kind);
    }
    delivery_close(d);
}

static void send_piece(delivery *d) {
    bool stream = d->request->stream, is_last = answer_is_written(d->answer);
    if (!d->started && !stream && is_last) {
        http_reply(d->connection, HTTP_JSON, d->piece);
    } else {
        if (!d->started) http_start(d->connection, stream ? STREAM_HEADERS : HTTP_JSON);
        http_send(d->connection, d->piece);
        if (is_last) http_end(d->connection, PROBLEM_NONE);
    }
    d->started = true;
    d->midway = !stream || answer_is_midway(d->answer);
    d->claim.stalled_since = 0;
    if (is_last) delivery_close(d);
}

bool delivery_advance(delivery *d) {
    bool stream = d->request->stream, has_more = true;
    while (has_more && d->connection && !http_is_behind(d->connection)) {
        size_t limit = stream || d->started ? PIECE_BYTES : WHOLE_BYTES;
        wh_status status = events_answer(d->events, d->answer, d->piece, limit);
        size_t length = evbuffer_get_length(d->piece);
        has_more = length >= limit;
        if (status != WH_OK || (!d->started && !claim_memory(d, length)))
            delivery_fail(d, PROBLEM_MEMORY);
        else if (length || stream) send_piece(d);
    }
    if (d->connection && !claim_memory(d, 0)) delivery_fail(d, PROBLEM_MEMORY);
    if (has_more && !d->claim.stalled_since) d->claim.stalled_since = wh_seconds();
    return !has_more;
}
