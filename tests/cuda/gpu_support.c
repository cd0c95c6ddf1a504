/* Opens the model of a GPU, and puts problems on it. */
#include "gpu_support.h"

#include "cuda/gpu.h"

wh_device *gpu;

void use_gpu(int multiprocessors, int shared_bytes) {
    wh_cuda_destroy(gpu);
    model_gpu.multiprocessors = multiprocessors;
    model_gpu.shared_bytes = shared_bytes;
    model_gpu.major = shared_bytes == H100 ? 9 : 8;
    assert_ok(wh_cuda_create(model_gpu.home, &gpu));
    wh_cuda_set_stream(gpu, model_gpu.stream);
}

int open_gpu(void **state) {
    model_gpu = (struct model_gpu){.stream = state, .current = 1};
    use_gpu(2, H100);
    seed_random(0);
    return 0;
}

int open_older_gpu(void **state) {
    open_gpu(state);
    use_gpu(2, A100);
    return 0;
}

int close_gpu(void **state) {
    wh_cuda_destroy(gpu);
    gpu = NULL;
    clean_up(state);
    return model_gpu.allocations != 0 || model_gpu.current != 1;
}

problem gpu_problem(wh_attention_desc desc, wh_type type) {
    desc.device = gpu;
    return make_problem(desc, type);
}

wh_gpu_work work_of(const wh_attention_desc *desc) {
    wh_attention_desc on_gpu = *desc;
    on_gpu.device = gpu;
    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    assert_ok(wh_plan_prepare(plan, &on_gpu, NULL));
    wh_attend_call call = {plan, {.head_dim = desc->head_dim}, .q.type = WH_F16};
    call.source.keys.type = call.source.values.type = WH_F16;
    const wh_attend_kernel *kernel;
    assert_ok(wh_choose_kernel(wh_gpu_of(gpu), &call, &kernel));
    wh_gpu_work work = wh_make_tasks(plan, kernel, model_gpu.multiprocessors,
                                     allocate(plan->group_count, sizeof(wh_group_work)));
    wh_plan_destroy(plan);
    return work;
}

wh_cache *gpu_cache(const problem *p, wh_type type) {
    const wh_attention_desc *d = &p->desc;
    wh_cache *cache;
    wh_cache_desc desc = {
        .shape = {d->kv_heads, d->head_dim, d->value_dim, type, .latent = p->latent},
        .window = d->window,
        .max_tokens = 2 * p->keys + 128L * d->batch,
        .device = d->device};
    assert_ok(wh_cache_create(&desc, &cache));
    return cache;
}

void append_keys(const problem *p, wh_sequence *sequence, int64_t first, int count) {
    const wh_attention_desc *d = &p->desc;
    wh_new_tokens tokens = {.tokens = count,
                            .k = tensor_from(p->k, first * d->kv_heads * d->head_dim),
                            .v = tensor_from(p->v, first * d->kv_heads * d->value_dim)};
    assert_ok(wh_cache_append(&sequence, 0, &tokens));
}
