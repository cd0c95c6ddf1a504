/* A GPU, and one call's use of it. */
#ifndef WH_CUDA_GPU_H
#define WH_CUDA_GPU_H

#include <cuda_runtime_api.h>

#include "cuda/launches.h"

typedef struct wh_gpu {
    wh_device device;
    int ordinal, multiprocessors;
    int block_shared_bytes, multiprocessor_shared_bytes;
    cudaStream_t stream;
    cudaMemPool_t pool; /* of scratch memory, which is taken and given back in stream order */
    wh_buffer lists;
} wh_gpu;

static inline wh_gpu *wh_gpu_of(wh_device *device) { return (wh_gpu *)device; }

wh_status wh_cuda_status(cudaError_t error, const char *what);

/* Makes the GPU the thread's current one, and later restores the caller's. */
wh_status wh_gpu_enter(const wh_gpu *gpu, int *previous);
void wh_gpu_leave(const wh_gpu *gpu, int previous);

/* That the GPU can reach this memory, and that it is aligned. */
wh_status wh_gpu_check_memory(const wh_gpu *gpu, const char *name, const void *data, int alignment);

wh_status wh_gpu_check_pages(const wh_gpu *gpu, const wh_paged *paged);

/* A call's lists, and the scratch memory after them. The lists are made at `here`, for `there`. */
typedef struct wh_visit {
    wh_gpu *gpu;
    char *here, *there;
    size_t list_bytes;
    int previous;
} wh_visit;

/* A visit that has begun must be ended. That passes a failure on, or reports its own. */
wh_status wh_visit_begin(wh_gpu *gpu, size_t list_bytes, size_t bytes, wh_visit *visit);
wh_status wh_visit_upload(const wh_visit *visit);
wh_status wh_visit_end(const wh_visit *visit, wh_status status);

/* Each kernel loops over its work, so the grid may be cut to what a GPU can launch. */
wh_status wh_visit_launch(const wh_visit *visit, const char *name, const void *kernel,
                          int64_t blocks, int shared_bytes, void *argument);

/* The entries of wh_device. */
wh_status wh_gpu_describe(const wh_device *device, const wh_attention_desc *desc,
                          wh_machine *machine);
wh_status wh_gpu_check_shape(const wh_kv_shape *shape);
wh_status wh_gpu_run(wh_device *device, const wh_call *call);
wh_status wh_gpu_copy_page(wh_device *device, const wh_paged *paged, int32_t to, int32_t from);
wh_status wh_gpu_check_write(wh_device *device, const wh_write *write, const wh_paged *paged);
wh_status wh_gpu_write(wh_device *device, const wh_write *write, const wh_paged *paged,
                       const int32_t *positions);

#endif
