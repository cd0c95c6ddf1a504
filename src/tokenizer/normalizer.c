/* The normalizers NFC, Prepend and Replace. For NFC, utf8proc decomposes and composes; marks are
 * ordered here, since it takes quadratic time. */
#include <stdlib.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "tokenizer/tokenizer.h"

enum {
    MAX_DECOMPOSITION = 4, /* characters, for a canonical one */
    FIRST_MARK = 0x300,    /* no character below it changes or joins the one before */
    CLASSES = 256,
    MAX_GROWTH = 16, /* no one stage reaches it, but several Replace could multiply */
    OPTIONS = UTF8PROC_STABLE | UTF8PROC_COMPOSE,
};

static wh_status add_stage(wh_normalizer *normalizer, wh_normalizer_stage added) {
    if (normalizer->count == WH_MAX_REWRITES)
        return WH_FAIL(WH_UNSUPPORTED, "the normalizer has more than %d stages", WH_MAX_REWRITES);
    normalizer->stages[normalizer->count++] = added;
    return WH_OK;
}

static wh_status load_nfc(void *normalizer, json_t *json) {
    (void)json;
    return add_stage(normalizer, (wh_normalizer_stage){WH_NFC});
}

static wh_status load_prepend(void *normalizer, json_t *json) {
    wh_normalizer_stage added = {WH_PREPEND};
    WH_TRY(wh_short_text_read(json, "Prepend", "prepend", &added.replacement.to));
    return add_stage(normalizer, added);
}

static wh_status load_replace(void *normalizer, json_t *json) {
    wh_normalizer_stage added = {WH_REPLACE};
    WH_TRY(wh_replacement_read(json, &added.replacement));
    return add_stage(normalizer, added);
}

wh_status wh_normalizer_load(wh_normalizer *normalizer, json_t *file) {
    static const wh_stage_type types[] = {
        {"NFC", load_nfc}, {"Prepend", load_prepend}, {"Replace", load_replace}, {0}};
    return wh_component_load(file, "normalizer", "normalizers", types, normalizer);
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

/* Leaves in codes, as UTF-8, the normal form of a run that nothing around it can join. */
static wh_status compose(wh_span run, wh_list *codes) {
    codes->bytes = 0;
    for (size_t offset = 0; offset < run.length;) {
        int32_t parts[MAX_DECOMPOSITION];
        size_t count = utf8proc_decompose_char(wh_utf8_next(run, &offset), parts, MAX_DECOMPOSITION,
                                               (utf8proc_option_t)OPTIONS, NULL);
        WH_TRY(wh_list_append(codes, parts, count * sizeof *parts));
    }
    size_t count = codes->bytes / sizeof(int32_t);
    WH_TRY(order_marks(codes->data, count));
    WH_TRY(wh_list_reserve(codes, 1)); /* utf8proc_reencode ends its text with a NUL */
    codes->bytes = utf8proc_reencode(codes->data, count, (utf8proc_option_t)OPTIONS);
    return WH_OK;
}

static bool may_change(int32_t code) {
    return code >= FIRST_MARK && !wh_unicode_skips_normalization(code);
}

/* Only runs of characters that may change, each with the one before it, go through utf8proc. */
static wh_status append_nfc(wh_marked_text source, wh_list *codes, wh_marked_list *out) {
    wh_span text = source.text;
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
        WH_TRY(wh_marked_copy(out, source, done, start));
        WH_TRY(compose(wh_span_slice(text, start, offset), codes));
        WH_TRY(wh_marked_substitute(out, source, start, offset, wh_list_span(codes)));
        start = done = offset;
    }
    return wh_marked_copy(out, source, done, text.length);
}

static wh_status run_stage(const wh_normalizer_stage *s, wh_marked_text source, wh_list *codes,
                           wh_marked_list *out) {
    wh_span from = wh_short_span(&s->replacement.from), to = wh_short_span(&s->replacement.to);
    wh_marked_clear(out);
    if (s->type == WH_NFC) return append_nfc(source, codes, out);
    if (s->type == WH_REPLACE) return wh_marked_replace(out, source, from, to);
    WH_TRY(wh_marked_substitute(out, source, 0, 0, to));
    return wh_marked_copy(out, source, 0, source.text.length);
}

wh_status wh_normalize(const wh_normalizer *normalizer, wh_normalizer_scratch *scratch,
                       wh_marked_text *marked) {
    size_t limit = MAX_GROWTH * (marked->text.length + WH_MAX_REWRITES);
    for (int i = 0; i < normalizer->count && marked->text.length; i++) {
        wh_marked_list *out = &scratch->buffers[i % 2];
        WH_TRY(run_stage(&normalizer->stages[i], *marked, &scratch->codes, out));
        if (out->text.bytes > limit)
            return WH_FAIL(WH_UNSUPPORTED, "the normalizer makes the text over %d times as long",
                           MAX_GROWTH);
        *marked = wh_marked_view(out);
    }
    return WH_OK;
}

void wh_normalizer_scratch_free(wh_normalizer_scratch *scratch) {
    for (size_t i = 0; i < WH_COUNT(scratch->buffers); i++) wh_marked_free(&scratch->buffers[i]);
    free(scratch->codes.data);
}
