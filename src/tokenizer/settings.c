/* Reads Replace and Metaspace. */
#include "tokenizer/settings.h"

#include <string.h>

#include "base/sizes.h"
#include "tokenizer/text.h"

wh_status wh_short_text_read(json_t *stage, const char *what, const char *key,
                             wh_short_text *text) {
    wh_span value;
    WH_TRY(wh_fields_read(stage, what, "{s:s%}", key, &value.data, &value.length));
    if (value.length >= sizeof text->data)
        return WH_FAIL(WH_UNSUPPORTED, "%s: the %s has %zu bytes; the limit is %zu", what, key,
                       value.length, sizeof text->data - 1);
    *text = (wh_short_text){.length = value.length};
    memcpy(text->data, value.data, value.length);
    return WH_OK;
}

wh_status wh_character_read(json_t *stage, const char *what, const char *key, wh_short_text *text) {
    WH_TRY(wh_short_text_read(stage, what, key, text));
    size_t end = 0;
    if (text->data[0]) wh_utf8_next(wh_short_span(text), &end);
    if (end && end == text->length) return WH_OK;
    return WH_FAIL(WH_CORRUPT, "%s: the %s must be one character", what, key);
}

wh_status wh_replacement_read(json_t *stage, wh_replacement *replacement) {
    json_t *pattern = json_object_get(stage, "pattern");
    if (json_object_get(pattern, "Regex"))
        return WH_FAIL(WH_UNSUPPORTED, "Replace with a Regex is not supported");
    WH_TRY(wh_short_text_read(pattern, "the pattern of Replace", "String", &replacement->from));
    if (!replacement->from.length)
        return WH_FAIL(WH_UNSUPPORTED, "Replace with an empty String is not supported");
    return wh_short_text_read(stage, "Replace", "content", &replacement->to);
}

wh_status wh_metaspace_read(json_t *stage, wh_metaspace *metaspace) {
    static const char *const schemes[] = {
        [WH_PREFIX_NEVER] = "never", [WH_PREFIX_FIRST] = "first", [WH_PREFIX_ALWAYS] = "always"};
    const char *scheme = "always";
    int split = true;
    WH_TRY(wh_fields_read(stage, "Metaspace", "{s?s, s?b}", "prepend_scheme", &scheme, "split",
                          &split));
    if (json_is_false(json_object_get(stage, "add_prefix_space"))) scheme = "never"; /* older */
    metaspace->split = split;
    for (size_t i = 0; i < WH_COUNT(schemes); i++) {
        if (strcmp(scheme, schemes[i]) != 0) continue;
        metaspace->prefix = (wh_prefix)i;
        return wh_character_read(stage, "Metaspace", "replacement", &metaspace->space);
    }
    return WH_FAIL(WH_UNSUPPORTED, "Metaspace: the prepend_scheme %s is not supported", scheme);
}
