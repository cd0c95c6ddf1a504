/* Joins jansson to libevent's buffers. */
#include "server/json_text.h"

#include <stdlib.h>

#include "text/utf8.h"

static int append_bytes(const char *bytes, size_t length, void *buffer) {
    return evbuffer_add(buffer, bytes, length);
}

bool json_text_append(struct evbuffer *buffer, json_t *value) {
    bool written = value && json_dump_callback(value, append_bytes, buffer,
                                               JSON_COMPACT | JSON_ENCODE_ANY) == 0;
    json_decref(value);
    return written;
}

json_t *json_text_lossy(const char *bytes, size_t length) {
    wh_list text = {0};
    wh_status status = WH_OK;
    for (size_t at = 0, step; at < length && status == WH_OK; at += step) {
        bool whole = wh_utf8_scan((wh_span){bytes + at, length - at}, &step) == WH_UTF8_WHOLE;
        status = wh_list_append(&text, whole ? bytes + at : "\xEF\xBF\xBD", whole ? step : 3);
    }
    json_t *string = status == WH_OK ? json_stringn(text.data ? text.data : "", text.bytes) : NULL;
    free(text.data);
    return string;
}
