/* Counts tokens in a hash table, so that a penalty's cost does not grow with the text's length. */
#include <stdlib.h>

#include "base/error.h"
#include "engine/random.h"
#include "engine/sampler.h"

/* The id's slot, or the empty one where it belongs. */
static int32_t *find_slot(const wh_history *h, int32_t id) {
    uint64_t mask = h->slot_count - 1, at = wh_random_mix(id) & mask;
    while (h->slots[at] && h->tokens[h->slots[at] - 1].id != id) at = (at + 1) & mask;
    return &h->slots[at];
}

static wh_status grow(wh_history *h) {
    int slot_count = h->slot_count ? 2 * h->slot_count : 64;
    wh_token_count *tokens = reallocarray(h->tokens, slot_count / 2, sizeof *tokens);
    if (tokens) h->tokens = tokens;
    int32_t *slots = tokens ? calloc(slot_count, sizeof *slots) : NULL;
    if (!slots) return WH_FAIL(WH_NO_MEMORY, "out of memory for the penalties");
    free(h->slots);
    h->slots = slots;
    h->slot_count = slot_count;
    for (int i = 0; i < h->count; i++) *find_slot(h, tokens[i].id) = i + 1;
    return WH_OK;
}

wh_status wh_history_add(wh_history *history, const wh_sampling *sampling, const int32_t *tokens,
                         int count, bool in_answer) {
    bool reads_all = sampling->repetition_penalty != 0 && sampling->repetition_penalty != 1;
    bool reads_answer = sampling->presence_penalty || sampling->frequency_penalty;
    if (!reads_all && !(reads_answer && in_answer)) return WH_OK;
    for (int i = 0; i < count; i++) {
        if (history->count == history->slot_count / 2) WH_TRY(grow(history));
        int32_t *slot = find_slot(history, tokens[i]);
        if (!*slot) {
            history->tokens[history->count++] = (wh_token_count){tokens[i]};
            *slot = history->count;
        }
        history->tokens[*slot - 1].in_answer += in_answer;
    }
    return WH_OK;
}

void wh_history_free(wh_history *history) {
    free(history->tokens);
    free(history->slots);
}
