/* What tells one model from another, for snapshots. */
#ifndef WH_MODEL_IDENTITY_H
#define WH_MODEL_IDENTITY_H

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"

/* Of the settings: the file's spacing and the order of its keys do not count. */
wh_status wh_hash_config(const wh_config *config, uint64_t *hash);

/* Of every byte of the weights' files, which stay out of the resident set. */
wh_status wh_hash_weights(const wh_safetensors *store, int threads, uint64_t *hash);

#endif
