/* NFC. utf8proc decomposes and composes; marks are ordered here, since it takes quadratic time. */
#include "text/normalizer.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "text/unicode.h"
#include "text/utf8.h"

enum {
    MAX_DECOMPOSITION = 4, /* characters, for a canonical one */
    FIRST_MARK = 0x300,    /* no character below it changes or joins the one before */
    CLASSES = 256,
    OPTIONS = UTF8PROC_STABLE | UTF8PROC_COMPOSE,
};

static wh_status load_nfc(void *normalizer, json_t *json) {
    (void)json;
    ((wh_normalizer *)normalizer)->nfc = true;
    return WH_OK;
}

wh_status wh_normalizer_load(wh_normalizer *normalizer, json_t *file) {
    static const wh_stage_type types[] = {{"NFC", load_nfc}};
    static const wh_part part = {"normalizer", "normalizers", types, WH_COUNT(types)};
    return wh_part_load(&part, file, normalizer);
}

static int class_of(int32_t code) { return utf8proc_get_property(code)->combining_class; }

/* A stable counting sort by combining class. */
static wh_status sort_marks(int32_t *marks, size_t count) {
    int32_t *sorted = wh_calloc(count, sizeof *sorted, "combining marks");
    if (!sorted) return WH_NO_MEMORY;
    size_t starts[CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++) starts[class_of(marks[i]) + 1]++;
    for (int i = 0; i < CLASSES; i++) starts[i + 1] += starts[i];
    for (size_t i = 0; i < count; i++) sorted[starts[class_of(marks[i])]++] = marks[i];
    memcpy(marks, sorted, count * sizeof *sorted);
    free(sorted);
    return WH_OK;
}

static wh_status order_marks(int32_t *codes, size_t count) {
    for (size_t start = 0, end; start < count; start = end + 1) {
        bool ordered = true;
        int previous = 0, current;
        for (end = start; end < count && (current = class_of(codes[end])); end++) {
            ordered &= current >= previous;
            previous = current;
        }
        if (!ordered) WH_TRY(sort_marks(codes + start, end - start));
    }
    return WH_OK;
}

/* Appends the normal form of a stretch that nothing around it can join. codes is scratch. */
static wh_status compose(wh_span stretch, wh_list *codes, wh_list *out) {
    codes->bytes = 0;
    for (size_t offset = 0; offset < stretch.length;) {
        int32_t parts[MAX_DECOMPOSITION];
        size_t count = utf8proc_decompose_char(wh_utf8_next(stretch, &offset), parts,
                                               MAX_DECOMPOSITION, (utf8proc_option_t)OPTIONS, NULL);
        WH_TRY(wh_list_append(codes, parts, count * sizeof *parts));
    }
    size_t count = codes->bytes / sizeof(int32_t);
    WH_TRY(order_marks(codes->data, count));
    WH_TRY(wh_list_reserve(codes, 1)); /* utf8proc_reencode ends its text with a NUL */
    size_t length = utf8proc_reencode(codes->data, count, (utf8proc_option_t)OPTIONS);
    return wh_list_append(out, codes->data, length);
}

static bool may_change(int32_t code) {
    return code >= FIRST_MARK && !wh_unicode_skips_normalization(code);
}

/* Only runs of characters that may change, each with the one before it, go through utf8proc. */
static wh_status append_nfc(wh_span text, wh_list *codes, wh_list *out) {
    size_t done = 0;
    for (size_t offset = 0, start = 0; offset < text.length;) {
        size_t here = offset;
        int32_t code = wh_utf8_next(text, &offset);
        if (!may_change(code)) {
            start = code < FIRST_MARK ? here : offset;
            continue;
        }
        for (size_t next = offset; next < text.length && may_change(wh_utf8_next(text, &next));)
            offset = next;
        WH_TRY(wh_list_append(out, text.data + done, start - done));
        WH_TRY(compose(wh_span_slice(text, start, offset), codes, out));
        start = done = offset;
    }
    return wh_list_append(out, text.data + done, text.length - done);
}

wh_status wh_normalize(const wh_normalizer *normalizer, wh_list *scratch, wh_span *text) {
    if (!normalizer->nfc) return WH_OK;
    wh_list codes = {0};
    scratch->bytes = 0;
    wh_status status = append_nfc(*text, &codes, scratch);
    free(codes.data);
    if (status == WH_OK) *text = wh_list_span(scratch);
    return status;
}
