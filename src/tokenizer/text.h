/* Text in memory: borrowed spans, lists that grow, and stepping through UTF-8. */
#ifndef WH_TOKENIZER_TEXT_H
#define WH_TOKENIZER_TEXT_H

#include <string.h>
#include <utf8proc.h>

#include "base/error.h"

/* Borrowed bytes. Inside the tokenizer they are always valid UTF-8. */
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

/* Appends zeros until the list has at least this many bytes. */
wh_status wh_list_pad(wh_list *list, size_t bytes);

static inline wh_span wh_list_span(const wh_list *list) {
    return (wh_span){list->data, list->bytes};
}

/* ---- UTF-8 ---- */

enum { WH_UTF8_MAX = 4 }; /* bytes in a character */

#define WH_UTF8_REPLACEMENT "\xEF\xBF\xBD" /* U+FFFD */

typedef enum wh_utf8_form {
    WH_UTF8_WHOLE,
    WH_UTF8_CUT, /* the bytes end inside a character */
    WH_UTF8_BROKEN,
} wh_utf8_form;

/* Classifies the first character of unchecked bytes, of which there is at least one. For a broken
 * form, *length is Unicode's "maximal subpart": the bytes that one U+FFFD replaces. */
wh_utf8_form wh_utf8_scan(wh_span bytes, size_t *length);

/* The length of the valid UTF-8 at the front. */
size_t wh_utf8_valid_length(wh_span bytes);

/* The character of valid text that starts at *offset, which moves past it. */
static inline int32_t wh_utf8_next(wh_span text, size_t *offset) {
    const uint8_t *bytes = (const uint8_t *)text.data + *offset;
    int32_t code = *bytes;
    *offset += code < 0x80 ? 1 : utf8proc_iterate(bytes, text.length - *offset, &code);
    return code;
}

/* The character of valid text that ends at *offset, which moves before it. */
int32_t wh_utf8_previous(wh_span text, size_t *offset);

/* The offset past the matching characters that follow `offset`, or before those that precede it. */
size_t wh_utf8_skip(wh_span text, size_t offset, bool (*matches)(int32_t code));
size_t wh_utf8_skip_back(wh_span text, size_t offset, bool (*matches)(int32_t code));

#endif
