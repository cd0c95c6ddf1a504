/* Copies its own argument into the GPU's memory. */
#include "cuda/kernels/warp.cuh"

namespace {

template <int BYTES> struct piece {
    wh_upload_head head;
    uint32_t words[BYTES / 4];
};

template <int BYTES> KERNEL(1) upload(ARGUMENT(piece<BYTES>) p) {
    int i = block_number() * WH_THREADS + thread_number();
    if (i < p.head.bytes / 4) p.head.to[i] = p.words[i];
}

} // namespace

const void *const wh_short_upload_kernel = (const void *)upload<WH_SHORT_UPLOAD>;
const void *const wh_long_upload_kernel = (const void *)upload<WH_LONG_UPLOAD>;
