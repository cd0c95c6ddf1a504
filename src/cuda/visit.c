/* Queues one call's work: its scratch memory, its lists and its kernels. */
#include <stdio.h>
#include <string.h>

#include "cuda/gpu.h"

wh_status wh_gpu_make_lists(wh_gpu *gpu, size_t bytes, char **lists) {
    WH_TRY(wh_buffer_reserve(&gpu->lists, bytes, "a GPU's lists"));
    *lists = memset(gpu->lists.data, 0, bytes);
    return WH_OK;
}

/* Hopper's kernels may start while the one before still runs, and wait for it themselves. */
wh_status wh_visit_launch(const wh_visit *visit, const char *name, const void *kernel, wh_grid grid,
                          void *argument) {
    enum { MOST_BLOCKS = 1 << 20 };
    if (grid.blocks == 0) return WH_OK;
    cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                 .val.programmaticStreamSerializationAllowed = 1};
    cudaLaunchConfig_t config = {.gridDim = {(unsigned)wh_min(grid.blocks, MOST_BLOCKS), 1, 1},
                                 .blockDim = {grid.threads, 1, 1},
                                 .dynamicSmemBytes = grid.shared_bytes,
                                 .stream = visit->gpu->stream,
                                 .attrs = &early,
                                 .numAttrs = visit->gpu->runs_hopper_code};
    cudaError_t error = cudaLaunchKernelExC(&config, kernel, &argument);
    if (error == cudaSuccess) return WH_OK;
    char what[64];
    snprintf(what, sizeof what, "launch the %s kernel", name);
    return wh_cuda_status(error, what);
}

static wh_status upload(const wh_visit *visit, char *to, size_t bytes) {
    struct {
        wh_upload_head head;
        char content[WH_UPLOAD_BYTES];
    } piece;
    for (size_t at = 0; at < bytes; at += WH_UPLOAD_BYTES) {
        size_t size = wh_min((int64_t)(bytes - at), WH_UPLOAD_BYTES);
        piece.head = (wh_upload_head){(int64_t *)(to + at), (int64_t)(size / sizeof(int64_t))};
        memcpy(piece.content, (const char *)visit->gpu->lists.data + at, size);
        wh_grid grid = {wh_ceil_div(piece.head.words, WH_WARP), WH_WARP};
        WH_TRY(wh_visit_launch(visit, "upload", wh_upload_kernel, grid, &piece));
    }
    return WH_OK;
}

wh_status wh_visit_begin(const wh_gpu *gpu, wh_luggage luggage, wh_lists *lists, wh_visit *visit) {
    bool held = luggage.list_bytes <= WH_HELD_BYTES && !luggage.writes_lists;
    size_t bytes = wh_size_add(luggage.scratch_bytes, held ? 0 : luggage.list_bytes);
    *visit = (wh_visit){gpu};
    WH_TRY(wh_gpu_enter(gpu, &visit->previous));
    wh_status status = WH_OK;
    if (bytes)
        status = wh_cuda_status(
            cudaMallocFromPoolAsync((void **)&visit->scratch, bytes, gpu->pool, gpu->stream),
            "allocate scratch memory");
    lists->uploaded = NULL;
    if (held) {
        memcpy(lists->held, gpu->lists.data, luggage.list_bytes);
    } else if (status == WH_OK) {
        lists->uploaded = visit->scratch + luggage.scratch_bytes;
        status = upload(visit, lists->uploaded, luggage.list_bytes);
    }
    return status == WH_OK ? WH_OK : wh_visit_end(visit, status);
}

wh_status wh_visit_end(const wh_visit *visit, wh_status status) {
    cudaError_t error = cudaSuccess;
    if (visit->scratch) error = cudaFreeAsync(visit->scratch, visit->gpu->stream);
    wh_gpu_leave(visit->gpu, visit->previous);
    return status != WH_OK ? status : wh_cuda_status(error, "free scratch memory");
}
