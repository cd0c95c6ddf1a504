/* What passes between the tokenizer's stages: spans of text, and the lists that they fill. */
#ifndef WH_TEXT_STREAM_H
#define WH_TEXT_STREAM_H

#include <string.h>

#include "base/error.h"

/* Borrowed bytes. Between stages they are always valid UTF-8. */
typedef struct wh_span {
    const char *data;
    size_t length;
} wh_span;

static inline wh_span wh_span_slice(wh_span span, size_t start, size_t end) {
    return (wh_span){span.data + start, end - start};
}

static inline bool wh_span_starts_with(wh_span span, wh_span start) {
    return span.length >= start.length && memcmp(span.data, start.data, start.length) == 0;
}

/* The stage that comes next. The span is borrowed for the length of the call. */
typedef struct wh_sink {
    wh_status (*take)(void *state, wh_span span);
    void *state;
} wh_sink;

/* Empty spans go no further. */
static inline wh_status wh_sink_put(wh_sink sink, wh_span span) {
    return span.length ? sink.take(sink.state, span) : WH_OK;
}

/* Bytes that keep their content as they grow. A zeroed struct is empty; free() releases data. */
typedef struct wh_list {
    void *data;
    size_t bytes, capacity;
} wh_list;

wh_status wh_list_grow(wh_list *list, size_t bytes);

/* Makes room for this many bytes after those in use. */
static inline wh_status wh_list_reserve(wh_list *list, size_t bytes) {
    return list->data && bytes <= list->capacity - list->bytes ? WH_OK : wh_list_grow(list, bytes);
}

static inline wh_status wh_list_append(wh_list *list, const void *data, size_t bytes) {
    WH_TRY(wh_list_reserve(list, bytes));
    if (bytes) memcpy((char *)list->data + list->bytes, data, bytes);
    list->bytes += bytes;
    return WH_OK;
}

static inline wh_span wh_list_span(const wh_list *list) {
    return (wh_span){list->data, list->bytes};
}

#endif
