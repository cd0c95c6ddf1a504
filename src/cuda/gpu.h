/* A GPU, and one call's use of it. */
#ifndef WH_CUDA_GPU_H
#define WH_CUDA_GPU_H

#include <cuda_runtime_api.h>

#include "cuda/launches.h"

typedef struct wh_gpu {
    wh_device device;
    int ordinal, multiprocessors, shared_bytes; /* the last is a block's limit */
    bool runs_hopper_code;
    cudaStream_t stream;
    cudaMemPool_t pool; /* of scratch memory, which is taken and given back in stream order */
    wh_buffer lists;
    int (*get_context)(void **context); /* the driver's cuCtxGetCurrent */
    int (*set_context)(void *context);  /* and cuCtxSetCurrent */
} wh_gpu;

static inline wh_gpu *wh_gpu_of(wh_device *device) { return (wh_gpu *)device; }

wh_status wh_cuda_status(cudaError_t error, const char *what);

/* Makes the GPU the thread's current one, and later restores the caller's context. Every runtime
 * call that needs a context goes between these, or it would create one on GPU 0. */
wh_status wh_gpu_enter(const wh_gpu *gpu, void **previous);
void wh_gpu_leave(const wh_gpu *gpu, void *previous);

/* That the GPU can reach this memory, and that it is aligned. */
wh_status wh_gpu_check_memory(const wh_gpu *gpu, const char *name, const void *data, int alignment);

wh_status wh_gpu_check_pages(const wh_gpu *gpu, const wh_paged *paged);

/* Zeroed memory for a call's lists, which lasts until the next call. */
wh_status wh_gpu_make_lists(wh_gpu *gpu, size_t bytes, char **lists);

typedef struct wh_visit {
    const wh_gpu *gpu;
    char *scratch;
    void *previous;
} wh_visit;

/* What a visit needs on the GPU. */
typedef struct wh_luggage {
    size_t list_bytes, scratch_bytes;
    bool writes_lists;
} wh_luggage;

/* Sends the lists that were made last. A visit that has begun must be ended. That passes a failure
 * on, or reports its own. */
wh_status wh_visit_begin(const wh_gpu *gpu, wh_luggage luggage, wh_lists *lists, wh_visit *visit);
wh_status wh_visit_end(const wh_visit *visit, wh_status status);

/* Each kernel loops over its work, so its blocks may be cut to what can be launched. */
typedef struct wh_grid {
    int64_t blocks;
    int threads, shared_bytes;
} wh_grid;

wh_status wh_visit_launch(const wh_visit *visit, const char *name, const void *kernel, wh_grid grid,
                          void *argument);

/* The entries of wh_device. */
wh_status wh_gpu_describe(const wh_device *device, const wh_attention_desc *desc, int *segment);
wh_status wh_gpu_check_shape(const wh_kv_shape *shape);
wh_status wh_gpu_run(wh_device *device, const wh_call *call);
wh_status wh_gpu_copy_page(wh_device *device, const wh_paged *paged, int32_t to, int32_t from);
wh_status wh_gpu_check_write(wh_device *device, const wh_write *write, const wh_paged *paged);
wh_status wh_gpu_write(wh_device *device, const wh_write *write, const wh_paged *paged,
                       const int32_t *positions);

#endif
