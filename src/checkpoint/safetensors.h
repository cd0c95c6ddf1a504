/* A checkpoint's tensors, in model.safetensors or in the shards of its index. */
#ifndef WH_CHECKPOINT_SAFETENSORS_H
#define WH_CHECKPOINT_SAFETENSORS_H

#include <jansson.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/files.h"

enum { WH_MAX_RANK = 8, WH_MAX_SHARDS = 4096, WH_OFFSET_BITS = 44 };

typedef struct wh_safetensors wh_safetensors;

/* A stored byte's address is a file's number and an offset in it. It has a pointer's type, so that
 * a wh_weight can hold it and slices can be cut from it, but it does not point into memory. */
static inline const void *wh_stored_address(int file, int64_t offset) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    return (const void *)(((uintptr_t)(file + 1) << WH_OFFSET_BITS) + offset);
}

static inline int wh_stored_file(const void *address) {
    return (int)((uintptr_t)address >> WH_OFFSET_BITS) - 1;
}

static inline int64_t wh_stored_offset(const void *address) {
    return (int64_t)((uintptr_t)address & (((uintptr_t)1 << WH_OFFSET_BITS) - 1));
}

typedef struct wh_stored_tensor {
    const void *data; /* a stored address; row-major */
    size_t bytes;
    wh_type type; /* WH_F32, WH_F16 or WH_BF16 */
    int rank;
    int64_t shape[WH_MAX_RANK];
} wh_stored_tensor;

/* Fetches and checks every shard. The store does not borrow the checkpoint. Its names lack the
 * parts that wrappers add in training, such as "_orig_mod." and "module.". */
WH_PRIVATE_API wh_status wh_safetensors_open(wh_checkpoint *checkpoint, wh_safetensors **store);

/* The same for a file of another name, or for an index if that name ends in ".json". NULL is the
 * usual name. */
wh_status wh_safetensors_open_named(wh_checkpoint *checkpoint, const char *file,
                                    wh_safetensors **store);
WH_PRIVATE_API void wh_safetensors_destroy(wh_safetensors *store);

/* Whether a tensor of any type has this name. */
bool wh_safetensors_has(const wh_safetensors *store, const char *name);

/* An object whose keys are the names of all the tensors. It is the store's own. */
json_t *wh_safetensors_names(const wh_safetensors *store);

/* WH_NOT_FOUND if no tensor has this name; WH_UNSUPPORTED if its type is not a wh_type. */
WH_PRIVATE_API wh_status wh_safetensors_find(const wh_safetensors *store, const char *name,
                                             wh_stored_tensor *tensor);

/* Fails with "tensor NAME has shape [...], but SOURCE implies [...]". */
wh_status wh_check_shape(const char *name, const wh_stored_tensor *tensor, const int64_t *shape,
                         int rank, const char *source);

/* Copies stored bytes, on any thread. A read that fails gives zeros: use nothing that was read
 * until wh_safetensors_check has passed. */
WH_PRIVATE_API void wh_safetensors_read(wh_safetensors *store, const void *address, size_t bytes,
                                        void *to);

/* Fails if a read did, or if a shard has been changed or replaced since it was opened. */
wh_status wh_safetensors_check(const wh_safetensors *store);

/* A whole shard, or NULL past the last. */
wh_input_file *wh_safetensors_file(wh_safetensors *store, int index);

#endif
