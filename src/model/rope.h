/* RoPE's frequencies, from a config's old or new spelling. */
#ifndef WH_MODEL_ROPE_H
#define WH_MODEL_ROPE_H

#include "checkpoint/config.h"

/* Fills frequencies[head_dim / 2]. */
wh_status wh_rope_read_frequencies(const wh_config *config, int head_dim, int context,
                                   float *frequencies);

#endif
