/* Sends a plan and its page tables to the GPU, and launches the kernels that run it. */
#include <string.h>

#include "cuda/gpu.h"

static wh_status check_memory(const wh_gpu *gpu, const wh_attend_call *call) {
    const wh_kv_source *source = &call->source;
    WH_TRY(wh_gpu_check_memory(gpu, "q", call->q.data, 2));
    WH_TRY(wh_gpu_check_memory(gpu, "out", call->out.data, wh_type_bytes(call->out.type)));
    if (call->extras.lse) WH_TRY(wh_gpu_check_memory(gpu, "lse", call->extras.lse, 4));
    if (source->paged.table) return wh_gpu_check_pages(gpu, &source->paged);
    if (!call->plan->total_keys) return WH_OK;
    WH_TRY(wh_gpu_check_memory(gpu, "k", source->k.data, 2));
    return wh_gpu_check_memory(gpu, "v", source->v.data, 2);
}

/* The keys that may be read through a member's table. Sharers read through the first one's. */
static wh_range keys_read(const wh_plan *plan, int m) {
    const wh_member *member = &plan->members[m];
    if (!member->queries) return (wh_range){0};
    wh_range seen = wh_keys_seen(plan, member, 0, member->queries - 1);
    int shared = m + 1 < plan->desc.batch ? member[1].shared : 0;
    return shared ? (wh_range){0, (int)wh_max(seen.end, shared)} : seen;
}

static wh_range pages_read(const wh_attend_call *call, int m) {
    wh_range keys = keys_read(call->plan, m);
    int tokens = call->source.page_tokens;
    if (!tokens || keys.begin >= keys.end) return (wh_range){0};
    return (wh_range){keys.begin / tokens, (int)wh_ceil_div(keys.end, tokens)};
}

/* Gives their size, and the place of the page tables. */
static size_t place_lists(const wh_attend_call *call, wh_attend_params *params, int64_t *tables) {
    const wh_plan *plan = call->plan;
    size_t bytes = 0, pages = 0;
    for (int m = 0; m < plan->desc.batch; m++) {
        wh_range read = pages_read(call, m);
        pages += read.end - read.begin;
    }
    params->tickets = (int)wh_carve(&bytes, 1, sizeof(int));
    params->groups = (int)wh_carve(&bytes, plan->group_count, sizeof(wh_group_work));
    params->members = (int)wh_carve(&bytes, plan->desc.batch, sizeof(wh_member));
    *tables = (int64_t)wh_carve(&bytes, pages, sizeof(int32_t));
    return bytes;
}

/* A member's groups are neighbours. */
static void list_tiles(const wh_attend_call *call, char *lists, int64_t place,
                       wh_attend_params *params) {
    wh_group_work *group = (wh_group_work *)(lists + params->groups),
                  *end = group + call->plan->group_count;
    for (int m = 0; m < call->plan->desc.batch; m++) {
        const wh_member *member = &call->plan->members[m];
        wh_range keys = keys_read(call->plan, m), pages = pages_read(call, m);
        if (keys.begin < keys.end)
            wh_source_tiles(&call->source, member->sequence, member->earlier_keys, 0, &params->keys,
                            &params->values);
        if (call->source.latent) params->values = params->keys;
        for (; group < end && group->member == m; group++) {
            group->key_data = params->keys.data, group->value_data = params->values.data;
            group->pages = place - pages.begin * (int64_t)sizeof(int32_t);
        }
        size_t bytes = (pages.end - pages.begin) * sizeof(int32_t);
        if (params->keys.pages) memcpy(lists + place, params->keys.pages + pages.begin, bytes);
        place += (int64_t)bytes;
    }
}

static bool has_whole_chunks(const wh_view *view, int width) {
    int64_t strides = view->batch_stride | view->token_stride | view->head_stride;
    return ((int64_t)(uintptr_t)view->data | strides | 2L * width) % WH_CHUNK == 0;
}

static void describe_rows(const wh_attend_call *call, wh_attend_params *params) {
    const wh_kv_source *source = &call->source;
    int key_width = call->head.head_dim, value_width = call->head.value_dim;
    wh_view k = source->k, v = source->v;
    if (source->paged.table) {
        k = v = (wh_view){.token_stride = wh_stored_row_bytes(&source->keys, key_width),
                          .head_stride = wh_head_stride(&source->paged)};
        if (source->latent) params->head.values = source->keys;
        else v.token_stride = wh_stored_row_bytes(&source->values, value_width);
    }
    params->keys.token_stride = k.token_stride;
    params->values.token_stride = v.token_stride;
    params->aligned_queries = has_whole_chunks(&call->q, key_width);
    params->aligned_tiles = has_whole_chunks(&k, key_width) && has_whole_chunks(&v, value_width);
}

static wh_status launch_merge(const wh_launch *launch, wh_attend_params *params) {
    int64_t quads = (int64_t)params->division.merged_rows * wh_state_quads(params->head.value_dim);
    wh_grid grid = {wh_ceil_div(quads * params->division.merge_ways, WH_MERGE_THREADS),
                    WH_MERGE_THREADS, WH_MERGE_SHARED_BYTES};
    return wh_launch_kernel(launch, "merge", wh_merge_kernel, grid, params);
}

wh_status wh_gpu_run(wh_device *device, const wh_attend_call *call) {
    wh_gpu *gpu = wh_gpu_of(device);
    const wh_plan *plan = call->plan;
    const wh_attend_kernel *kernel;
    WH_TRY(wh_choose_kernel(gpu, call, &kernel));
    if (!plan->total_queries) return WH_OK;
    WH_TRY(check_memory(gpu, call));

    wh_attend_params params = {*plan, call->head, call->q, call->out, call->extras.lse};
    int64_t tables;
    wh_gpu_workspace workspace = {place_lists(call, &params, &tables)};
    char *lists;
    WH_TRY(wh_gpu_make_lists(gpu, workspace.list_bytes, &lists));
    memcpy(lists + params.members, plan->members, plan->desc.batch * sizeof *plan->members);

    wh_gpu_work work =
        wh_make_tasks(plan, kernel, gpu->multiprocessors, (wh_group_work *)(lists + params.groups));
    params.division = work.division;
    list_tiles(call, lists, tables, &params);
    describe_rows(call, &params);

    wh_grid grid = {wh_min(work.division.tasks, gpu->multiprocessors), kernel->threads,
                    kernel->shared_bytes};
    size_t carry_floats = work.carries ? grid.blocks * kernel->carry_floats : 0;
    size_t state_floats = wh_size_mul(work.states, wh_stored_state_floats(call->head.value_dim));
    workspace.scratch_bytes = wh_size_mul(wh_size_add(carry_floats, state_floats), sizeof(float));
    workspace.writes_lists = work.division.tasks > grid.blocks;
    wh_launch launch;
    WH_TRY(wh_launch_begin(gpu, workspace, &params.lists, &launch));
    params.carries = (float *)launch.scratch;
    params.states = state_floats ? params.carries + carry_floats : NULL;
    wh_status status = wh_launch_kernel(
        &launch, "attend", call->q.type == WH_BF16 ? kernel->bf16 : kernel->f16, grid, &params);
    if (status == WH_OK) status = launch_merge(&launch, &params);
    return wh_launch_end(&launch, status);
}
