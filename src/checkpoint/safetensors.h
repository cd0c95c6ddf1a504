/* Reading and writing safetensors files. */
#ifndef WH_CHECKPOINT_SAFETENSORS_H
#define WH_CHECKPOINT_SAFETENSORS_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/tensor_source.h"

/* Fetches and checks a file, or the shards of an index if its name ends in ".json". NULL stands for
 * model.safetensors or its index. The source does not borrow the checkpoint. Its names lack the
 * parts that wrappers add in training, such as "_orig_mod." and "module.". */
WH_PRIVATE_API wh_status wh_safetensors_open(wh_checkpoint *checkpoint, const char *file,
                                             wh_tensor_source **source);

/* ---- Writing a file whose tensors are filled in any order ---- */

typedef struct wh_new_tensor {
    char *name;
    wh_type type; /* WH_F32, WH_F16 or WH_BF16 */
    int rank;
    int64_t shape[WH_MAX_RANK];
    int64_t offset; /* in the file; set when that is created */
} wh_new_tensor;

typedef struct wh_safetensors_writer wh_safetensors_writer;

/* Creates the file with the header of tensors[count], and takes the disk space for them all. */
wh_status wh_safetensors_writer_create(const char *path, wh_new_tensor *tensors, int count,
                                       wh_safetensors_writer **writer);
void wh_safetensors_writer_destroy(wh_safetensors_writer *writer);

/* Stores data[count] from a tensor's element `first` on, rounded to the tensor's type. */
wh_status wh_safetensors_write(wh_safetensors_writer *writer, const wh_new_tensor *tensor,
                               int64_t first, const void *data, wh_type type, int64_t count);

/* Returns once all that was written is on the disk. */
wh_status wh_safetensors_writer_finish(wh_safetensors_writer *writer);

#endif
