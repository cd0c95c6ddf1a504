/* What the penalties look back on: a choice's distinct tokens, each with its count. */
#ifndef WH_ENGINE_HISTORY_H
#define WH_ENGINE_HISTORY_H

#include "writehead/engine.h"

typedef struct wh_token_count {
    int32_t id;
    int32_t in_answer; /* 0 for a token that only the prompt has */
} wh_token_count;

/* A zeroed struct is empty. */
typedef struct wh_history {
    wh_token_count *tokens; /* [count], with room for slot_count / 2 */
    int32_t *slots;         /* [slot_count]: a hash table by id, of indices into tokens, plus 1 */
    int count, slot_count;
} wh_history;

/* Counts tokens[count] of the prompt or of the answer, if a penalty of `sampling` reads them. */
wh_status wh_history_add(wh_history *history, const wh_sampling *sampling, const int32_t *tokens,
                         int count, bool in_answer);

void wh_history_free(wh_history *history);

#endif
