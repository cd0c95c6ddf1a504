/* Fits a call to one of the attend kernels, or says why none takes it. */
#include "cuda/choose.h"

enum { BLOCKS_A_MULTIPROCESSOR = 2, RESERVED_SHARED_BYTES = 1024 /* by the driver, a block */ };

static wh_status lacks(const char *what) {
    return WH_FAIL(WH_UNSUPPORTED, "%s is not implemented on a GPU", what);
}

/* The narrowest that fits, with room for `rows` if one has it. */
static wh_status find_kernel(int head_dim, int value_dim, int rows,
                             const wh_attend_kernel **found) {
    const wh_attend_kernel *k = wh_attend_kernels;
    while (k->rows && (k->key_width < head_dim || k->value_width < value_dim)) k++;
    if (!k->rows)
        return WH_FAIL(WH_UNSUPPORTED,
                       "head_dim %d with value_dim %d is too wide for a GPU, which takes 256, or a "
                       "latent of 576 with 512",
                       head_dim, value_dim);
    while (k->rows < rows && k[1].key_width == k->key_width) k++;
    *found = k;
    return WH_OK;
}

static wh_status check_stored(const wh_attend_kernel *k, wh_type keys, wh_type values,
                              bool latent) {
    if (keys == WH_F32 || keys == WH_INT4) return lacks(keys == WH_F32 ? "f32" : "int4");
    if (values != keys) return lacks("a type for the values other than the keys'");
    if (k->value_width < k->key_width && !latent)
        return lacks("a head wider than 256 whose values are not the front of its keys");
    return WH_OK;
}

wh_status wh_gpu_check_shape(const wh_kv_shape *shape) {
    const wh_attend_kernel *k;
    WH_TRY(find_kernel(shape->head_dim, shape->value_dim, 0, &k));
    return check_stored(k, shape->type, shape->value_type, shape->latent);
}

wh_status wh_gpu_describe(const wh_device *device, const wh_attention_desc *desc,
                          wh_machine *machine) {
    const wh_attend_kernel *smallest, *largest;
    WH_TRY(find_kernel(desc->head_dim, desc->value_dim, 0, &smallest));
    WH_TRY(find_kernel(desc->head_dim, desc->value_dim, INT32_MAX, &largest));
    *machine =
        (wh_machine){.workers = ((const wh_gpu *)device)->multiprocessors * BLOCKS_A_MULTIPROCESSOR,
                     .block_rows = largest->rows,
                     /* Fewer would only idle warps, and read the keys again. */
                     .least_block_rows = smallest->rows,
                     .row_multiple = 16, /* a product's */
                     .read_cost = 100,
                     .least_keys = 256,
                     .rounds = 1};
    return WH_OK;
}

static bool values_are_keys(const wh_call *call) {
    const wh_view *k = &call->source.k, *v = &call->source.v;
    if (call->source.paged.table) return call->source.latent;
    return k->data == v->data && k->type == v->type && k->packed == v->packed &&
           k->batch_stride == v->batch_stride && k->token_stride == v->token_stride &&
           k->head_stride == v->head_stride && call->head.value_dim <= call->head.head_dim;
}

static int take(int *total, int bytes) {
    int offset = *total;
    *total += (int)wh_round_up(bytes, WH_CHUNK);
    return offset;
}

/* All but the number of stages. */
static wh_shared_layout lay_out(const wh_attend_kernel *k, bool coded, bool latent) {
    int row_bytes = 2 * k->key_width + WH_CHUNK, code_bytes = k->step * (k->key_width + WH_CHUNK);
    wh_shared_layout s = {.values = latent ? 0 : k->step * row_bytes};
    int step_bytes = s.values + k->step * row_bytes;
    take(&s.bytes, k->rows * (int)sizeof(wh_block_row));
    s.spoilt = take(&s.bytes, k->step);
    s.queries = take(&s.bytes, k->rows * row_bytes);
    s.decoded = take(&s.bytes, coded ? step_bytes : 0);
    s.stages = s.bytes;
    take(&s.stage_bytes, coded ? code_bytes : step_bytes);
    if (!coded) return s;
    s.value_codes = take(&s.stage_bytes, latent ? 0 : code_bytes);
    s.key_scales = take(&s.stage_bytes, k->step * (int)sizeof(float));
    s.value_scales = take(&s.stage_bytes, k->step * (int)sizeof(float));
    s.anchor = take(&s.stage_bytes, 2 * k->key_width);
    return s;
}

/* As many as leave room for a second block, or failing that as many as fit. */
static wh_status add_stages(const wh_gpu *gpu, wh_shared_layout *s) {
    int share = gpu->multiprocessor_shared_bytes / BLOCKS_A_MULTIPROCESSOR - RESERVED_SHARED_BYTES;
    int count = (share - s->bytes) / s->stage_bytes;
    if (count < 2) count = (gpu->block_shared_bytes - s->bytes) / s->stage_bytes;
    if (count < 2)
        return WH_FAIL(WH_UNSUPPORTED,
                       "heads of this width need %d bytes of shared memory, and GPU %d has %d",
                       s->bytes + 2 * s->stage_bytes, gpu->ordinal, gpu->block_shared_bytes);
    s->stage_count = (int)wh_min(count, WH_MOST_STAGES);
    s->bytes += s->stage_count * s->stage_bytes;
    return WH_OK;
}

wh_status wh_choose_kernel(const wh_gpu *gpu, const wh_call *call, const void **kernel,
                           wh_shared_layout *shared) {
    const wh_head *head = &call->head;
    wh_type type = call->q.type, stored = call->source.keys.type;
    bool latent = values_are_keys(call);
    if (call->extras.mask.data) return lacks("a mask");
    if (call->extras.alibi_slopes) return lacks("alibi_slopes");
    if (call->extras.sinks) return lacks("sinks");
    if (type == WH_F32) return lacks("f32");
    const wh_attend_kernel *k;
    WH_TRY(find_kernel(head->head_dim, head->value_dim, call->plan->most_rows, &k));
    WH_TRY(check_stored(k, stored, call->source.values.type, latent));
    if (stored != type && stored != WH_INT8) return lacks("mixing f16 with bf16");
    *kernel = type == WH_BF16 ? k->bf16 : k->f16;
    *shared = lay_out(k, stored == WH_INT8, latent);
    return add_stages(gpu, shared);
}
