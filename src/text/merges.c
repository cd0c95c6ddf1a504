/* Reads merges in both spellings, "a b" and ["a", "b"]. */
#include "text/merges.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/utf8.h"

static bool read_pair(const json_t *json, wh_span *left, wh_span *right) {
    if (json_is_array(json)) {
        *left = wh_field_span(json_array_get(json, 0));
        *right = wh_field_span(json_array_get(json, 1));
        return json_array_size(json) == 2 && left->data && right->data;
    }
    wh_span line = wh_field_span(json);
    const char *space = line.data ? memchr(line.data, ' ', line.length) : NULL;
    if (!space) return false;
    *left = wh_span_slice(line, 0, space - line.data);
    *right = wh_span_slice(line, left->length + 1, line.length);
    return !memchr(right->data, ' ', right->length);
}

/* The first line of a merges.txt, which some converters kept. */
static bool is_header(const json_t *json) {
    return json_is_string(json) && strncmp(json_string_value(json), "#version", 8) == 0;
}

static wh_status find_token(const wh_vocabulary *vocabulary, wh_span text, int32_t *id) {
    *id = wh_vocabulary_find(vocabulary, text);
    if (*id != WH_NO_ID) return WH_OK;
    return WH_FAIL(WH_CORRUPT, "\"%.*s\" is not in the vocab", (int)text.length, text.data);
}

static void note_seam(wh_merges *merges, wh_span left, wh_span right) {
    if (!left.length || !right.length) return;
    size_t end = left.length, start = 0;
    size_t flag = wh_merges_hash(merges, wh_utf8_previous(left, &end), wh_utf8_next(right, &start));
    merges->seams[flag / 8] |= 1 << flag % 8;
}

/* A pair that is listed again takes its later rank. joined is scratch. */
static wh_status add_merge(wh_merges *merges, const json_t *json, uint32_t rank,
                           const wh_vocabulary *vocabulary, wh_list *joined) {
    wh_span left, right;
    if (!read_pair(json, &left, &right))
        return WH_FAIL(WH_CORRUPT, "it must be two tokens, as \"a b\" or [\"a\", \"b\"]");
    joined->bytes = 0;
    WH_TRY(wh_list_append(joined, left.data, left.length));
    WH_TRY(wh_list_append(joined, right.data, right.length));
    wh_merge merge = {.rank = rank};
    WH_TRY(find_token(vocabulary, left, &merge.left));
    WH_TRY(find_token(vocabulary, right, &merge.right));
    WH_TRY(find_token(vocabulary, wh_list_span(joined), &merge.joined));
    *wh_merges_find(merges, merge.left, merge.right) = merge;
    note_seam(merges, left, right);
    return WH_OK;
}

wh_status wh_merges_load(wh_merges *merges, json_t *model, const wh_vocabulary *vocabulary) {
    const json_t *list = json_object_get(model, "merges");
    if (!json_is_array(list)) return WH_FAIL(WH_CORRUPT, "the model needs a list of merges");
    size_t count = json_array_size(list);
    for (merges->bits = 3; (size_t)1 << merges->bits < 2 * count;) merges->bits++;
    merges->slots = wh_calloc((size_t)1 << merges->bits, sizeof(wh_merge), "the merges");
    merges->seams = wh_calloc((size_t)1 << (merges->bits - 3), 1, "the merges");
    if (!merges->slots || !merges->seams) return WH_NO_MEMORY;
    wh_list joined = {0};
    wh_status status = WH_OK;
    for (size_t i = 0; i < count && status == WH_OK; i++) {
        const json_t *json = json_array_get(list, i);
        if (!is_header(json)) status = add_merge(merges, json, i + 1, vocabulary, &joined);
        if (status != WH_OK) wh_set_error("merges[%zu]: %s", i, wh_last_error());
    }
    free(joined.data);
    return status;
}

void wh_merges_free(wh_merges *merges) {
    free(merges->slots);
    free(merges->seams);
}
