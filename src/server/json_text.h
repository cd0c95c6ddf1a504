/* Writing JSON into libevent's buffers. Answers are written a piece at a time, so they do without
 * trees of values.
 *
 * Each of these returns false if memory ran out. */
#ifndef WH_SERVER_JSON_TEXT_H
#define WH_SERVER_JSON_TEXT_H

#include <event2/buffer.h>

#include "tokenizer/text.h"

/* Punctuation, keys and whatever else is JSON already. */
static inline bool json_text_put(struct evbuffer *buffer, const char *json) {
    return evbuffer_add(buffer, json, strlen(json)) == 0;
}

/* Bytes that form no character become U+FFFD. */
bool json_text_string(struct evbuffer *buffer, wh_span text);

/* The same without the quotes, for a string that is in parts. */
bool json_text_letters(struct evbuffer *buffer, wh_span text);

/* A finite number, with enough digits to round-trip. */
bool json_text_real(struct evbuffer *buffer, double number);

/* A list with a number for each byte. */
bool json_text_bytes(struct evbuffer *buffer, wh_span bytes);

#endif
