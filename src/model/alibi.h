/* Falcon's ALiBi, as a bias for each head and key. */
#ifndef WH_MODEL_ALIBI_H
#define WH_MODEL_ALIBI_H

#include "base/memory.h"
#include "writehead/attention.h"

/* A mask for sequences of at most `keys` tokens, which borrows `memory`. */
wh_status wh_alibi_mask(int heads, int head_dim, int keys, wh_buffer *memory, wh_mask *mask);

#endif
