/* Queues one call's work: its scratch memory, its lists and its kernels. */
#include <stdio.h>
#include <string.h>

#include "cuda/gpu.h"

wh_status wh_visit_begin(wh_gpu *gpu, size_t list_bytes, size_t bytes, wh_visit *visit) {
    WH_TRY(wh_buffer_reserve(&gpu->lists, list_bytes, "a GPU's lists"));
    *visit = (wh_visit){gpu, memset(gpu->lists.data, 0, list_bytes), .list_bytes = list_bytes};
    WH_TRY(wh_gpu_enter(gpu, &visit->previous));
    wh_status status = wh_cuda_status(
        cudaMallocFromPoolAsync((void **)&visit->there, bytes, gpu->pool, gpu->stream),
        "allocate scratch memory");
    if (status != WH_OK) wh_gpu_leave(gpu, visit->previous);
    return status;
}

wh_status wh_visit_end(const wh_visit *visit, wh_status status) {
    cudaError_t error = cudaFreeAsync(visit->there, visit->gpu->stream);
    wh_gpu_leave(visit->gpu, visit->previous);
    return status != WH_OK ? status : wh_cuda_status(error, "free scratch memory");
}

wh_status wh_visit_launch(const wh_visit *visit, const char *name, const void *kernel,
                          int64_t blocks, int shared_bytes, void *argument) {
    enum { MOST_BLOCKS = 1 << 20 };
    if (blocks == 0) return WH_OK;
    dim3 grid = {(unsigned)wh_min(blocks, MOST_BLOCKS), 1, 1}, threads = {WH_THREADS, 1, 1};
    cudaError_t error =
        cudaLaunchKernel(kernel, grid, threads, &argument, shared_bytes, visit->gpu->stream);
    if (error == cudaSuccess) return WH_OK;
    char what[64];
    snprintf(what, sizeof what, "launch the %s kernel", name);
    return wh_cuda_status(error, what);
}

wh_status wh_visit_upload(const wh_visit *visit) {
    struct {
        wh_upload_head head;
        char content[WH_LONG_UPLOAD];
    } piece;
    for (size_t at = 0; at < visit->list_bytes; at += WH_LONG_UPLOAD) {
        int64_t bytes = wh_min((int64_t)(visit->list_bytes - at), WH_LONG_UPLOAD);
        piece.head = (wh_upload_head){(uint32_t *)(visit->there + at), bytes};
        memcpy(piece.content, visit->here + at, bytes);
        const void *kernel =
            bytes > WH_SHORT_UPLOAD ? wh_long_upload_kernel : wh_short_upload_kernel;
        WH_TRY(wh_visit_launch(visit, "upload", kernel, wh_ceil_div(bytes, 4L * WH_THREADS), 0,
                               &piece));
    }
    return WH_OK;
}
