/* Whether a cache has room for what some sequences are going to append. */
#ifndef WH_CACHE_ROOM_H
#define WH_CACHE_ROOM_H

#include "base/error.h"
#include "writehead/cache.h"

/* For sequences[count], which are distinct and of one cache, to reach lengths[count] together, by
 * appends of at most step_tokens. It errs toward false, by a page or so for each sequence. A
 * length of 0 stands for a sequence that is released first. */
WH_PRIVATE_API bool wh_cache_has_room(wh_sequence *const *sequences, const int32_t *lengths,
                                      int count, int step_tokens);

#endif
