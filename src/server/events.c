/* Packs and unpacks events. Each is a record, then its top logprobs, then its text. */
#include "server/events.h"

typedef struct record {
    int index;
    wh_request_usage usage;
    wh_event event; /* its pointers are stale */
} record;

static wh_status out_of_memory(void) {
    return WH_FAIL(WH_NO_MEMORY, "out of memory for the answer");
}

wh_status events_put(struct evbuffer *events, int index, const wh_event *event) {
    record r = {index, wh_request_get_usage(event->request), *event};
    size_t top_bytes = event->top_count * sizeof *event->top;
    if (evbuffer_expand(events, sizeof r + top_bytes + event->text_bytes)) return out_of_memory();
    evbuffer_add(events, &r, sizeof r);
    if (top_bytes) evbuffer_add(events, event->top, top_bytes);
    if (event->text_bytes) evbuffer_add(events, event->text, event->text_bytes);
    return WH_OK;
}

static wh_status give_next(struct evbuffer *events, answer *a) {
    record r;
    wh_logprob top[WH_MAX_TOP_LOGPROBS];
    evbuffer_remove(events, &r, sizeof r);
    evbuffer_remove(events, top, r.event.top_count * sizeof *top);
    r.event.top = top;
    size_t length = r.event.text_bytes;
    r.event.text = length ? (char *)evbuffer_pullup(events, (ev_ssize_t)length) : "";
    wh_status status = r.event.text ? answer_take(a, r.index, &r.event, r.usage) : out_of_memory();
    evbuffer_drain(events, length);
    return status;
}

wh_status events_answer(struct evbuffer *events, answer *a, struct evbuffer *output, size_t limit) {
    WH_TRY(answer_write(a, output, limit));
    while (evbuffer_get_length(events) && evbuffer_get_length(output) < limit) {
        WH_TRY(give_next(events, a));
        WH_TRY(answer_write(a, output, limit));
    }
    return WH_OK;
}
