/* Writing JSON into libevent's buffers. */
#ifndef WH_SERVER_JSON_TEXT_H
#define WH_SERVER_JSON_TEXT_H

#include <event2/buffer.h>
#include <jansson.h>
#include <stdbool.h>

/* Appends the value and frees it. False if memory ran out, or value is NULL for that reason. */
bool json_text_append(struct evbuffer *buffer, json_t *value);

/* A string in which bytes that form no character have become U+FFFD. */
json_t *json_text_lossy(const char *bytes, size_t length);

#endif
