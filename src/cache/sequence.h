/* What other folders need to know of a cache's sequences. */
#ifndef WH_CACHE_SEQUENCE_H
#define WH_CACHE_SEQUENCE_H

#include "cache/pages.h"

/* Checks that sequences[batch] are of one cache, which has this layer. */
wh_status wh_paged_of_sequences(wh_sequence *const *sequences, int batch, int layer,
                                wh_paged *paged);

int wh_sequence_layer_length(const wh_sequence *sequence, int layer);

/* The first token that the layer still holds: 0, unless its window has given pages back. */
int wh_sequence_layer_start(const wh_sequence *sequence, int layer);

/* Whether sequences[count], which are distinct and of one cache, can all grow to lengths[count] by
 * appends of at most step_tokens. It errs toward false, by a page or so for each sequence. A
 * length of 0 stands for a sequence that is released first. */
WH_PRIVATE_API bool wh_cache_can_hold(wh_sequence *const *sequences, const int32_t *lengths,
                                      int count, int step_tokens);

#endif
