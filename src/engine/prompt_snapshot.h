/* A request's prompt, from and to a snapshot. */
#ifndef WH_ENGINE_PROMPT_SNAPSHOT_H
#define WH_ENGINE_PROMPT_SNAPSHOT_H

#include "engine/state.h"

/* Replaces *sequence by what the request's snapshot has of the prompt's first `most` tokens, unless
 * it has no snapshot or that is less. */
wh_status wh_prompt_restore(const wh_request *request, int most, wh_sequence **sequence);

/* Saves the sequence, which is the whole prompt, if the request asks for it. */
wh_status wh_prompt_save(const wh_request *request, const wh_sequence *sequence);

#endif
