/* Copies its own argument into the GPU's memory. */
#include "cuda/kernels/warp.cuh"

namespace {

struct piece {
    wh_upload_head head;
    int64_t words[WH_UPLOAD_BYTES / sizeof(int64_t)];
};

KERNEL(WH_WARP) upload(ARGUMENT(piece) p) {
    int i = block_number() * WH_WARP + thread_number();
    allow_later_kernels();
    int64_t word = p.words[i];
    await_earlier_kernels();
    if (i < p.head.words) p.head.to[i] = word;
}

} // namespace

const void *const wh_upload_kernel = (const void *)upload;
