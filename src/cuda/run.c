/* Sends a plan and its page tables to the GPU, and launches the kernels that run it. */
#include <string.h>

#include "cuda/choose.h"

static wh_status check_memory(const wh_gpu *gpu, const wh_call *call) {
    const wh_source *source = &call->source;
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

static wh_range pages_read(const wh_call *call, int m) {
    wh_range keys = keys_read(call->plan, m);
    int tokens = call->source.page_tokens;
    if (!tokens || keys.begin >= keys.end) return (wh_range){0};
    return (wh_range){keys.begin / tokens, (int)wh_ceil_div(keys.end, tokens)};
}

/* Byte offsets in a visit's memory. */
typedef struct places {
    size_t members, parties, blocks, tasks, share_ends, merges, tiles, pages, list_bytes;
    size_t partials, stacks, bytes;
} places;

static places place_lists(const wh_call *call, int64_t grid, int64_t stack_floats) {
    const wh_plan *plan = call->plan;
    size_t pages = 0;
    for (int m = 0; m < plan->desc.batch; m++) {
        wh_range read = pages_read(call, m);
        pages += read.end - read.begin;
    }
    places p = {0};
    p.members = wh_carve(&p.bytes, plan->desc.batch, sizeof *plan->members);
    p.parties = wh_carve(&p.bytes, plan->party_count, sizeof *plan->parties);
    p.blocks = wh_carve(&p.bytes, plan->block_count, sizeof *plan->blocks);
    p.tasks = wh_carve(&p.bytes, plan->task_count, sizeof *plan->tasks);
    p.share_ends = wh_carve(&p.bytes, plan->share_count, sizeof *plan->share_ends);
    p.merges = wh_carve(&p.bytes, plan->merge_count, sizeof *plan->merges);
    p.tiles = wh_carve(&p.bytes, plan->desc.batch, sizeof(wh_kv_tiles));
    p.pages = wh_carve(&p.bytes, pages, sizeof(int32_t));
    p.list_bytes = p.bytes;
    size_t state_bytes = wh_state_floats(call->head.value_dim) * sizeof(float);
    p.partials = wh_carve(&p.bytes, plan->partial_count, state_bytes);
    p.stacks = wh_carve(&p.bytes, grid, stack_floats * sizeof(float));
    return p;
}

/* Puts an array among the lists, and gives its address on the GPU. */
static void *send(const wh_visit *visit, size_t place, const void *from, size_t count,
                  size_t size) {
    memcpy(visit->here + place, from, count * size);
    return visit->there + place;
}

static void send_plan(const wh_visit *v, const places *p, wh_plan *plan) {
    plan->members = send(v, p->members, plan->members, plan->desc.batch, sizeof *plan->members);
    plan->parties = send(v, p->parties, plan->parties, plan->party_count, sizeof *plan->parties);
    plan->blocks = send(v, p->blocks, plan->blocks, plan->block_count, sizeof *plan->blocks);
    plan->tasks = send(v, p->tasks, plan->tasks, plan->task_count, sizeof *plan->tasks);
    plan->share_ends = send(v, p->share_ends, plan->share_ends, plan->share_count, sizeof(int64_t));
    plan->merges = send(v, p->merges, plan->merges, plan->merge_count, sizeof(int64_t));
    plan->partials = (float *)(v->there + p->partials);
}

static void send_tiles(const wh_visit *visit, const places *p, const wh_call *call,
                       wh_attend_launch *launch) {
    const wh_source *source = &call->source;
    wh_kv_tiles *tiles = (wh_kv_tiles *)(visit->here + p->tiles);
    size_t place = p->pages;
    for (int m = 0; m < call->plan->desc.batch; m++) {
        const wh_member *member = &call->plan->members[m];
        wh_range keys = keys_read(call->plan, m), pages = pages_read(call, m);
        if (keys.begin >= keys.end) continue;
        wh_tiles *k = &tiles[m].keys, *v = &tiles[m].values;
        wh_source_tiles(source, member->sequence, member->earlier_keys, 0, k, v);
        if (!k->pages) continue;
        size_t count = pages.end - pages.begin;
        const int32_t *sent = send(visit, place, k->pages + pages.begin, count, sizeof *sent);
        k->pages = v->pages = sent - pages.begin;
        place += count * sizeof *sent;
        if (!k->packed) continue;
        k->token_stride = wh_stored_row_bytes(source->keys.type, call->head.head_dim);
        v->token_stride = wh_stored_row_bytes(source->values.type, call->head.value_dim);
    }
    launch->tiles = (const wh_kv_tiles *)(visit->there + p->tiles);
    int64_t paged_stride = wh_head_stride(&source->paged);
    launch->key_head_stride = source->paged.table ? paged_stride : source->k.head_stride;
    launch->value_head_stride = source->paged.table ? paged_stride : source->v.head_stride;
}

wh_status wh_gpu_run(wh_device *device, const wh_call *call) {
    wh_gpu *gpu = wh_gpu_of(device);
    const wh_plan *plan = call->plan;
    wh_attend_launch launch = {*plan, call->head, call->q, call->out, call->extras.lse};
    const void *kernel;
    WH_TRY(wh_choose_kernel(gpu, call, &kernel, &launch.shared));
    if (!plan->task_count) return WH_OK;
    WH_TRY(check_memory(gpu, call));
    int64_t grid = wh_min(plan->share_count, plan->machine.workers);
    launch.stack_floats = (int64_t)wh_tree_levels(plan->most_segments) * plan->most_rows *
                          wh_state_floats(call->head.value_dim);
    places p = place_lists(call, grid, launch.stack_floats);

    wh_visit visit;
    WH_TRY(wh_visit_begin(gpu, p.list_bytes, p.bytes, &visit));
    send_plan(&visit, &p, &launch.plan);
    send_tiles(&visit, &p, call, &launch);
    launch.stacks = (float *)(visit.there + p.stacks);
    wh_status status = wh_visit_upload(&visit);
    if (status == WH_OK)
        status = wh_visit_launch(&visit, "attend", kernel, grid, launch.shared.bytes, &launch);
    int64_t strips =
        plan->merge_count * plan->most_merged_rows * wh_merge_strips(call->head.value_dim);
    if (status == WH_OK)
        status = wh_visit_launch(&visit, "merge", wh_merge_kernel, wh_ceil_div(strips, WH_WARPS), 0,
                                 &launch);
    return wh_visit_end(&visit, status);
}
