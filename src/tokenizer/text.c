/* Grows lists by doubling, and checks UTF-8. */
#include "tokenizer/text.h"

#include <stdlib.h>

#include "base/sizes.h"

enum { LEAST_BYTES = 256 };

wh_status wh_list_grow(wh_list *list, size_t bytes) {
    size_t capacity = wh_size_add(list->capacity + list->bytes + LEAST_BYTES, bytes);
    void *data = realloc(list->data, capacity);
    if (!data) return WH_FAIL(WH_NO_MEMORY, "out of memory: %zu bytes for text", capacity);
    list->data = data;
    list->capacity = capacity;
    return WH_OK;
}

/* ---- UTF-8. utf8proc cannot tell a cut character from a broken one, nor its length. ---- */

static bool is_continuation(uint8_t byte) { return (byte & 0xC0) == 0x80; }

/* Some lead bytes narrow the next one, to rule out overlong forms, surrogates and codes past
 * U+10FFFF. */
static bool may_follow(uint8_t lead, uint8_t second) {
    switch (lead) {
    case 0xE0: return second >= 0xA0;
    case 0xED: return second < 0xA0;
    case 0xF0: return second >= 0x90;
    case 0xF4: return second < 0x90;
    default: return true;
    }
}

wh_utf8_form wh_utf8_scan(wh_span bytes, size_t *length) {
    const uint8_t *data = (const uint8_t *)bytes.data;
    uint8_t lead = data[0];
    *length = 1;
    if (lead < 0x80) return WH_UTF8_WHOLE;
    if (lead < 0xC2 || lead > 0xF4) return WH_UTF8_BROKEN;
    for (size_t whole = 2 + (lead >= 0xE0) + (lead >= 0xF0); *length < whole; ++*length) {
        if (*length == bytes.length) return WH_UTF8_CUT;
        if (!is_continuation(data[*length]) || !may_follow(lead, data[1])) return WH_UTF8_BROKEN;
    }
    return WH_UTF8_WHOLE;
}

static bool starts_with_ascii(wh_span bytes, size_t *length) {
    uint64_t block;
    *length = sizeof block;
    if (bytes.length < sizeof block) return false;
    memcpy(&block, bytes.data, sizeof block);
    return !(block & 0x8080808080808080U);
}

size_t wh_utf8_valid_length(wh_span bytes) {
    wh_span rest = bytes;
    for (size_t length; rest.length && (starts_with_ascii(rest, &length) ||
                                        wh_utf8_scan(rest, &length) == WH_UTF8_WHOLE);)
        rest = wh_span_slice(rest, length, rest.length);
    return bytes.length - rest.length;
}

int32_t wh_utf8_previous(wh_span text, size_t *offset) {
    do --*offset;
    while (is_continuation(text.data[*offset]));
    size_t start = *offset;
    return wh_utf8_next(text, &start);
}

size_t wh_utf8_skip(wh_span text, size_t offset, bool (*matches)(int32_t code)) {
    for (size_t at = offset; at < text.length && matches(wh_utf8_next(text, &at));) offset = at;
    return offset;
}

size_t wh_utf8_skip_back(wh_span text, size_t offset, bool (*matches)(int32_t code)) {
    for (size_t at = offset; at && matches(wh_utf8_previous(text, &at));) offset = at;
    return offset;
}
