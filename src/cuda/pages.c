/* Writes and copies a GPU's pages. */
#include "cuda/gpu.h"

wh_status wh_gpu_check_pages(const wh_gpu *gpu, const wh_paged *paged) {
    if (paged->slab_stride % WH_CHUNK)
        return WH_FAIL(WH_INVALID, "on a GPU, page_stride must be a multiple of %d", WH_CHUNK);
    return wh_gpu_check_memory(gpu, "the pages' data", paged->data, WH_CHUNK);
}

static wh_status copy_tiles(const wh_gpu *gpu, const wh_paged *paged, const wh_tiles *tiles,
                            int32_t to, int32_t from) {
    if (!tiles->page_stride) return WH_OK; /* a latent's values */
    size_t stride = wh_head_stride(paged);
    return wh_cuda_status(cudaMemcpy2DAsync(wh_page_address(tiles, to), stride,
                                            wh_page_address(tiles, from), stride,
                                            tiles->page_stride, paged->layout.shape.kv_heads,
                                            cudaMemcpyDeviceToDevice, gpu->stream),
                          "copy a page");
}

wh_status wh_gpu_copy_page(wh_device *device, const wh_paged *paged, int32_t to, int32_t from) {
    const wh_gpu *gpu = wh_gpu_of(device);
    wh_tiles keys, values;
    wh_head_tiles(paged, 0, &keys, &values);
    void *previous;
    WH_TRY(wh_gpu_enter(gpu, &previous));
    wh_status status = copy_tiles(gpu, paged, &keys, to, from);
    if (status == WH_OK) status = copy_tiles(gpu, paged, &values, to, from);
    wh_gpu_leave(gpu, previous);
    return status;
}

wh_status wh_gpu_check_write(wh_device *device, const wh_write *write, const wh_paged *paged) {
    const wh_gpu *gpu = wh_gpu_of(device);
    if (!write->total) return WH_OK;
    WH_TRY(wh_gpu_check_pages(gpu, paged));
    WH_TRY(wh_gpu_check_memory(gpu, "k", write->k.data, wh_type_bytes(write->k.type)));
    if (paged->layout.shape.latent) return WH_OK;
    return wh_gpu_check_memory(gpu, "v", write->v.data, wh_type_bytes(write->v.type));
}

static int64_t list_writes(const wh_write *write, const wh_paged *paged, const int32_t *positions,
                           wh_page_write *list) {
    int64_t count = 0;
    for (wh_write_run run = {0}; wh_next_run(write, positions, &run);) {
        wh_tiles keys, values;
        wh_paged_tiles(paged, run.sequence, 0, &keys, &values);
        bool has_values = !paged->layout.shape.latent;
        list[count++] = (wh_page_write){
            .k = wh_view_row(&write->k, run.sequence, run.earlier, run.token, 0),
            .v =
                has_values ? wh_view_row(&write->v, run.sequence, run.earlier, run.token, 0) : NULL,
            .keys = wh_tile_address(&keys, run.position),
            .values = wh_tile_address(&values, run.position),
            .first = run.position % WH_TILE,
            .count = run.count};
    }
    return count;
}

wh_status wh_gpu_write(wh_device *device, const wh_write *write, const wh_paged *paged,
                       const int32_t *positions) {
    size_t runs = 0, bytes = 0;
    for (wh_write_run run = {0}; wh_next_run(write, positions, &run);) runs++;
    if (!runs) return WH_OK;
    wh_carve(&bytes, runs, sizeof(wh_page_write));
    wh_gpu *gpu = wh_gpu_of(device);
    char *list;
    WH_TRY(wh_gpu_make_lists(gpu, bytes, &list));
    wh_write_params params = {.write_count =
                                  list_writes(write, paged, positions, (wh_page_write *)list),
                              .k = write->k,
                              .v = paged->layout.shape.latent ? write->k : write->v,
                              .layout = paged->layout,
                              .head_stride = wh_head_stride(paged)};
    wh_launch launch;
    WH_TRY(wh_launch_begin(gpu, (wh_gpu_workspace){.list_bytes = bytes}, &params.lists, &launch));
    wh_grid grid = {params.write_count * paged->layout.shape.kv_heads, WH_THREADS};
    return wh_launch_end(&launch,
                         wh_launch_kernel(&launch, "write", wh_write_kernel, grid, &params));
}
