/* A checkpoint's tensors, mapped from model.safetensors or from the shards of its index. */
#ifndef WH_CHECKPOINT_SAFETENSORS_H
#define WH_CHECKPOINT_SAFETENSORS_H

#include <jansson.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/files.h"

enum { WH_MAX_RANK = 8 };

typedef struct wh_safetensors wh_safetensors;

/* A view into a mapped file, valid until the store is destroyed. */
typedef struct wh_stored_tensor {
    const void *data; /* row-major, and possibly unaligned */
    size_t bytes;
    wh_type type; /* WH_F32, WH_F16 or WH_BF16 */
    int rank;
    int64_t shape[WH_MAX_RANK];
} wh_stored_tensor;

/* Fetches and checks every shard. The store does not borrow the checkpoint. */
WH_PRIVATE_API wh_status wh_safetensors_open(wh_checkpoint *checkpoint, wh_safetensors **store);
WH_PRIVATE_API void wh_safetensors_destroy(wh_safetensors *store);

/* Whether a tensor of any type has this name. */
bool wh_safetensors_has(const wh_safetensors *store, const char *name);

/* An object whose keys are the names of all the tensors. It is the store's own. */
json_t *wh_safetensors_names(const wh_safetensors *store);

/* WH_NOT_FOUND if no tensor has this name; WH_UNSUPPORTED if its type is not a wh_type. */
WH_PRIVATE_API wh_status wh_safetensors_find(const wh_safetensors *store, const char *name,
                                             wh_stored_tensor *tensor);

/* A whole shard, or NULL past the last. */
const wh_mapped_file *wh_safetensors_file(const wh_safetensors *store, int index);

/* Drops the pages under a tensor, or under any part of one, from the resident set. They stay
 * readable, and come back from the file if they are read again. data must point into a store:
 * any other memory would be zeroed. */
void wh_safetensors_evict(const void *data, size_t bytes);

#endif
