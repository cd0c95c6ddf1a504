/* Checks of token counts and strides. */
#include "formats/tensor.h"

#define MAX_STRIDE ((int64_t)1 << 44)

wh_status wh_resolve_batch(int given, bool has_counts, int *batch) {
    /* An idle engine passes this, and its arrays then hold what the last request left there. */
    if (!given && has_counts)
        return WH_FAIL(WH_INVALID, "batch is 0, but an array of counts is given; set batch to the "
                                   "array's length, and skip the call if there are no sequences");
    *batch = given ? given : 1;
    return wh_check_range("batch", *batch, 1, WH_MAX_BATCH);
}

wh_status wh_check_counts(const char *name, wh_counts counts, int batch, int64_t *total) {
    *total = 0;
    for (int b = 0; b < batch; b++) {
        int count = wh_count(counts, b);
        if (count < 0 || count > WH_MAX_TOKENS)
            return WH_FAIL(WH_INVALID, "sequence %d has %d %s; it may have from 0 to %d", b, count,
                           name, WH_MAX_TOKENS);
        *total += count;
    }
    return WH_OK;
}

wh_status wh_check_whole_blocks(const char *name, const char *what, int64_t count, wh_type type) {
    if (!wh_formats[type].block_scaled || count % WH_SCALED_BLOCK == 0) return WH_OK;
    return WH_FAIL(WH_INVALID, "%s has a %s of %lld elements; in %s it must be a multiple of %d",
                   name, what, (long long)count, wh_type_name(type), WH_SCALED_BLOCK);
}

wh_status wh_stride_bytes(const char *name, int64_t stride, int64_t fallback, wh_type type,
                          int64_t *bytes) {
    stride = wh_resolve_stride(stride, fallback);
    if (stride < -MAX_STRIDE || stride > MAX_STRIDE)
        return WH_FAIL(WH_INVALID, "%s has a stride of %lld elements; the limit is 2^44", name,
                       (long long)stride);
    WH_TRY(wh_check_whole_blocks(name, "stride", stride, type));
    *bytes = wh_row_bytes(type, stride);
    return WH_OK;
}

wh_status wh_view_for(wh_use use, const char *name, const wh_tensor *tensor, int64_t tokens,
                      int heads, int dim, wh_view *view) {
    if (!tensor || (!tensor->data && tokens)) return WH_FAIL(WH_INVALID, "%s has no data", name);
    if (tensor->head_stride && tensor->head_stride != dim && !tensor->token_stride)
        return WH_FAIL(WH_INVALID, "%s has a head_stride, so it needs a token_stride too", name);
    *view = (wh_view){.data = tensor->data, .packed = tensor->batch_stride == 0};
    WH_TRY(wh_resolve_format(name, tensor->type, WH_F32, use, &view->type));
    WH_TRY(wh_check_whole_blocks(name, "width", dim, view->type));
    WH_TRY(wh_stride_bytes(name, tensor->batch_stride, 0, view->type, &view->batch_stride));
    WH_TRY(
        wh_stride_bytes(name, tensor->token_stride, heads * dim, view->type, &view->token_stride));
    return wh_stride_bytes(name, tensor->head_stride, dim, view->type, &view->head_stride);
}

wh_status wh_output_view_of(const char *name, const wh_tensor *out, int64_t tokens, int heads,
                            int dim, wh_view *view) {
    WH_TRY(wh_view_of(name, out, tokens, heads, dim, view));
    if (out->batch_stride == WH_BROADCAST || out->token_stride == WH_BROADCAST ||
        out->head_stride == WH_BROADCAST)
        return WH_FAIL(WH_INVALID, "%s cannot have a WH_BROADCAST stride", name);
    return WH_OK;
}
