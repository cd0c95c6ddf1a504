/* Follows one match for as long as it holds, and changes to a longer one if the tables have it. */
#include "engine/ngrams.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "engine/random.h"

/* How many of the tokens before `earlier` equal those before `later`, up to `most`. */
static int common_suffix(const int32_t *tokens, int earlier, int later, int most) {
    int length = 0;
    while (length < wh_min(most, earlier) &&
           tokens[earlier - 1 - length] == tokens[later - 1 - length])
        length++;
    return length;
}

/* The slot of the n tokens before `end`, or the one where they belong. That is empty, unless the
 * search has grown too long: a prompt can be written so that all its n-grams collide. */
static int32_t *find_slot(const wh_ngram_table *table, const int32_t *tokens, int end, int n) {
    uint64_t at = 0, mask = table->slot_count - 1;
    for (int i = end - n; i < end; i++) at = wh_random_mix(at + tokens[i] + 1);
    for (int probes = 1; probes < WH_NGRAM_PROBES; probes++, at++) {
        int32_t held = table->ends[at & mask];
        if (!held || common_suffix(tokens, held, end, n) == n) break;
    }
    return &table->ends[at & mask];
}

static wh_status grow(wh_ngram_table *table, const int32_t *tokens, int n) {
    wh_ngram_table grown = {NULL, table->count, wh_max(2 * table->slot_count, 64)};
    grown.ends = wh_calloc(grown.slot_count, sizeof *grown.ends, "a table of n-grams");
    if (!grown.ends) return WH_NO_MEMORY;
    for (int64_t i = 0; i < table->slot_count; i++)
        if (table->ends[i]) *find_slot(&grown, tokens, table->ends[i], n) = table->ends[i];
    free(table->ends);
    *table = grown;
    return WH_OK;
}

wh_status wh_ngrams_add(wh_ngrams *ngrams, const int32_t *tokens) {
    int end = ++ngrams->seen;
    bool holds = ngrams->match_length && tokens[ngrams->match_end++] == tokens[end - 1];
    ngrams->match_length = holds ? (int)wh_min(ngrams->match_length + 1, WH_LONGEST_MATCH) : 0;

    for (int order = 0, n = 1; order < WH_NGRAM_ORDERS && n <= end; order++, n *= 2) {
        wh_ngram_table *table = &ngrams->tables[order];
        if (table->count == table->slot_count / 2) WH_TRY(grow(table, tokens, n));
        int32_t *slot = find_slot(table, tokens, end, n);
        int length = common_suffix(tokens, *slot, end, WH_LONGEST_MATCH);
        if (length > ngrams->match_length) {
            ngrams->match_end = *slot;
            ngrams->match_length = length;
        }
        table->count += !*slot;
        *slot = end;
    }
    return WH_OK;
}

void wh_ngrams_continue(const wh_ngrams *ngrams, const int32_t *tokens, int count, int32_t *draft) {
    int period = ngrams->seen - ngrams->match_end;
    for (int i = 0; i < count; i++) draft[i] = tokens[ngrams->match_end + i % period];
}

void wh_ngrams_free(wh_ngrams *ngrams) {
    for (int order = 0; order < WH_NGRAM_ORDERS; order++) free(ngrams->tables[order].ends);
    *ngrams = (wh_ngrams){0};
}
