/* Stepping through UTF-8. */
#ifndef WH_TEXT_UTF8_H
#define WH_TEXT_UTF8_H

#include <utf8proc.h>

#include "text/stream.h"

enum { WH_UTF8_MAX = 4 }; /* bytes in a character */

#define WH_UTF8_REPLACEMENT "\xEF\xBF\xBD" /* U+FFFD */

typedef enum wh_utf8_form {
    WH_UTF8_WHOLE,
    WH_UTF8_CUT, /* the bytes end inside a character */
    WH_UTF8_BROKEN,
} wh_utf8_form;

/* Judges what stands at the front of unchecked bytes, of which there is at least one. For a broken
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

#endif
