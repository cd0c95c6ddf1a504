/* Turns the listed merges into a table of ids. */
#include "tokenizer/merges.h"

#include <stdlib.h>

#include "base/memory.h"
#include "tokenizer/text.h"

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

/* A pair that is listed again takes its later rank. */
static wh_status add_merge(wh_merges *merges, const wh_source *source, wh_listed_merge listed,
                           uint32_t rank, const wh_vocabulary *vocabulary) {
    if (listed.form == WH_MERGE_HEADER) return WH_OK;
    if (listed.form != WH_MERGE_PAIR)
        return WH_FAIL(WH_CORRUPT, "it must be two tokens, as \"a b\" or [\"a\", \"b\"]");
    wh_span left = wh_source_text(source, listed.start, listed.middle);
    wh_span right = wh_source_text(source, listed.middle, listed.end);
    wh_bpe_merge merge = {.rank = rank};
    WH_TRY(find_token(vocabulary, left, &merge.left));
    WH_TRY(find_token(vocabulary, right, &merge.right));
    WH_TRY(find_token(vocabulary, wh_source_text(source, listed.start, listed.end), &merge.joined));
    *wh_merges_find(merges, merge.left, merge.right) = merge;
    note_seam(merges, left, right);
    return WH_OK;
}

wh_status wh_merges_load(wh_merges *merges, const wh_source *source,
                         const wh_vocabulary *vocabulary) {
    if (!json_is_array(json_object_get(json_object_get(source->settings, "model"), "merges")))
        return WH_FAIL(WH_CORRUPT, "the model needs a list of merges");
    const wh_listed_merge *listed = source->merges.data;
    size_t count = source->merges.bytes / sizeof *listed;
    for (merges->bits = 3; (size_t)1 << merges->bits < 2 * count;) merges->bits++;
    merges->slots = wh_calloc((size_t)1 << merges->bits, sizeof(wh_bpe_merge), "the merges");
    merges->seams = wh_calloc((size_t)1 << (merges->bits - 3), 1, "the merges");
    if (!merges->slots || !merges->seams) return WH_NO_MEMORY;
    for (size_t i = 0; i < count; i++) {
        wh_status status = add_merge(merges, source, listed[i], i + 1, vocabulary);
        if (status != WH_OK) return WH_FAIL(status, "merges[%zu]: %s", i, wh_last_error());
    }
    return WH_OK;
}

void wh_merges_free(wh_merges *merges) {
    free(merges->slots);
    free(merges->seams);
}
