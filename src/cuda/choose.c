/* Fits a call to one of the attend kernels, or says why none takes it. */
#include "cuda/gpu.h"

static wh_status lacks(const char *what) {
    return WH_FAIL(WH_UNSUPPORTED, "%s is not implemented on a GPU", what);
}

/* The narrowest that fits. */
static wh_status find_kernel(bool is_quantized, bool for_hopper, int head_dim, int value_dim,
                             const wh_attend_kernel **found) {
    for (const wh_attend_kernel *k = wh_attend_kernels; k->rows; k++) {
        *found = k;
        if (k->is_quantized == is_quantized && k->for_hopper == for_hopper &&
            k->key_width >= head_dim && k->value_width >= value_dim)
            return WH_OK;
    }
    return WH_FAIL(WH_UNSUPPORTED,
                   "head_dim %d with value_dim %d is too wide for a GPU, which takes 256, or a "
                   "latent of 576 with 512",
                   head_dim, value_dim);
}

static wh_status check_stored(const wh_attend_kernel *k, wh_type keys, wh_type values,
                              bool latent) {
    if (!wh_serves(keys, WH_FOR_GPU)) return lacks(wh_type_name(keys));
    if (values != keys) return lacks("a type for the values other than the keys'");
    if (k->value_width < k->key_width && !latent)
        return lacks("a head wider than 256 whose values are not the front of its keys");
    return WH_OK;
}

wh_status wh_gpu_check_shape(const wh_kv_shape *shape) {
    const wh_attend_kernel *k;
    if (shape->sketch_bits) return WH_FAIL(WH_UNSUPPORTED, "a GPU's pages keep no sketch");
    WH_TRY(find_kernel(false, false, shape->head_dim, shape->value_dim, &k));
    return check_stored(k, shape->type, shape->value_type, shape->latent);
}

wh_status wh_gpu_describe(const wh_device *device, const wh_attention_desc *desc, int *segment) {
    const wh_attend_kernel *k;
    WH_TRY(find_kernel(false, ((const wh_gpu *)device)->runs_hopper_code, desc->head_dim,
                       desc->value_dim, &k));
    *segment = k->step * WH_SEGMENT_STEPS;
    return WH_OK;
}

static bool values_are_keys(const wh_attend_call *call) {
    const wh_view *k = &call->source.k, *v = &call->source.v;
    if (call->source.paged.table) return call->source.latent;
    return k->data == v->data && k->type == v->type && k->packed == v->packed &&
           k->batch_stride == v->batch_stride && k->token_stride == v->token_stride &&
           k->head_stride == v->head_stride && call->head.value_dim <= call->head.head_dim;
}

wh_status wh_choose_kernel(const wh_gpu *gpu, const wh_attend_call *call,
                           const wh_attend_kernel **kernel) {
    wh_type type = call->q.type, stored = call->source.keys.type;
    if (call->extras.mask.data) return lacks("a mask");
    if (call->extras.alibi_slopes) return lacks("alibi_slopes");
    if (call->extras.sinks) return lacks("sinks");
    if (!wh_serves(type, WH_FOR_GPU)) return lacks(wh_type_name(type));
    bool is_quantized = wh_formats[stored].integer;
    WH_TRY(find_kernel(is_quantized, gpu->runs_hopper_code, call->head.head_dim,
                       call->head.value_dim, kernel));
    WH_TRY(check_stored(*kernel, stored, call->source.values.type, values_are_keys(call)));
    if (stored != type && !is_quantized) return lacks("mixing f16 with bf16");
    if ((*kernel)->shared_bytes <= gpu->shared_bytes) return WH_OK;
    return WH_FAIL(WH_UNSUPPORTED,
                   "heads of this width need %d bytes of shared memory, and GPU %d has %d",
                   (*kernel)->shared_bytes, gpu->ordinal, gpu->shared_bytes);
}
