/* What tells one model from another, for snapshots. */
#ifndef WH_MODEL_IDENTITY_H
#define WH_MODEL_IDENTITY_H

#include "model/tensors.h"

/* Of the settings: the file's spacing and the order of its keys do not count. */
wh_status wh_hash_config(const wh_config *config, uint64_t *hash);

/* Of every byte of the weights' files and, if there is an adapter, of its settings and tensors. */
wh_status wh_hash_weights(const wh_tensors *tensors, int threads, uint64_t *hash);

#endif
