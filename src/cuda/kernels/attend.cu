/* Runs a plan's tasks. A block of threads takes a share, and stages each task's keys through shared
 * memory several steps ahead of the arithmetic. */
#include "cuda/kernels/softmax.cuh"

namespace {

/* The keys that some row of a run sees, and those that all do. */
struct spans {
    wh_range some, all;
};

DEVICE int least(int a, int b) { return a < b ? a : b; }
DEVICE int most(int a, int b) { return a > b ? a : b; }

DEVICE spans spans_of(const wh_block_row *rows, int first, int end) {
    spans s = {{INT32_MAX, 0}, {0, INT32_MAX}};
    for (int r = first + lane_number(); r < end; r += WH_WARP) {
        wh_range keys = rows[r].keys;
        s.all = {most(s.all.begin, keys.begin), least(s.all.end, keys.end)};
        if (keys.begin < keys.end)
            s.some = {least(s.some.begin, keys.begin), most(s.some.end, keys.end)};
    }
    UNROLLED_FOR (int bit = 1; bit < WH_WARP; bit *= 2) {
        s.some = {least(s.some.begin, exchange(s.some.begin, bit)),
                  most(s.some.end, exchange(s.some.end, bit))};
        s.all = {most(s.all.begin, exchange(s.all.begin, bit)),
                 least(s.all.end, exchange(s.all.end, bit))};
    }
    if (s.some.end == 0) s.some.begin = 0;
    return s;
}

DEVICE wh_block_row *block_rows() { return (wh_block_row *)shared_memory(); }

/* Describes the task's rows in shared memory, and starts copying their queries there. */
template <typename S>
DEVICE void load_rows(const wh_attend_launch &a, const wh_task *task, const wh_block *block) {
    barrier();
    if (thread_number() < S::ROWS) {
        wh_block_row row = {};
        if (thread_number() < block->rows) row = describe_row(a, block, thread_number());
        row.keys = {most(row.keys.begin, task->begin), least(row.keys.end, task->end)};
        block_rows()[thread_number()] = row;
    }
    barrier();
    copy_rows<2 * S::KEY_WIDTH>(a, shared_memory() + a.shared.queries,
                                (int)wh_round_up(block->rows, S::WARP_ROWS), 2 * a.head.head_dim,
                                [](int row) { return block_rows()[row].query; });
}

/* The steps in flight. */
template <typename S> struct pipeline {
    step_source<S> source;
    int stage; /* that of the next step */

    DEVICE char *memory_of(int index) const {
        const wh_shared_layout &s = source.a.shared;
        return shared_memory() + s.stages + index * s.stage_bytes;
    }

    DEVICE void fill(int start) {
        ROLLED_FOR (int i = 0; i < source.a.shared.stage_count - 1; i++)
            source.fetch(memory_of(i), start + i * S::STEP);
        stage = 0;
    }

    /* The keys of the step at `start`. The stage of the one before is free past the barrier. */
    DEVICE char *next(int start) {
        static_assert(WH_MOST_STAGES == 4, "there is a wait for each count of stages");
        const wh_shared_layout &s = source.a.shared;
        if (s.stage_count == 4) await_copies<2>();
        else if (s.stage_count == 3) await_copies<1>();
        else await_copies<0>();
        barrier();
        source.fetch(memory_of((stage ? stage : s.stage_count) - 1),
                     start + (s.stage_count - 1) * S::STEP);
        char *arrived = memory_of(stage);
        stage = stage + 1 == s.stage_count ? 0 : stage + 1;
        if (!source.is_coded()) return arrived;
        source.decode(shared_memory() + s.decoded, arrived, start);
        barrier();
        return shared_memory() + s.decoded;
    }
};

/* Every thread comes here, but a warp whose rows see none of the step does no arithmetic. */
template <typename S>
DEVICE void attend_step(const wh_attend_launch &a, warp_rows<S> &rows, char *keys, int start,
                        const spans &block, wh_range own) {
    int end = start + S::STEP;
    bool *spoilt = nullptr;
    if (most(start, block.some.begin) < block.all.begin ||
        least(end, block.some.end) > block.all.end) {
        spoilt = (bool *)(shared_memory() + a.shared.spoilt);
        take_out_non_finite<S>(keys + a.shared.values, spoilt);
        barrier();
    }
    if (start >= own.end || end <= own.begin) return;
    typename warp_rows<S>::score_tiles scores = {};
    rows.score(scores, shared_memory() + a.shared.queries, keys);
    if (a.head.softcap != 0) rows.cap(scores, a.head);
    if (start < block.all.begin || end > block.all.end)
        rows.hide(scores, block_rows(), start, spoilt);
    rows.weigh(scores, a.head.scale_log2);
    rows.add_values(scores, keys + a.shared.values);
}

/* This block of threads' states, under those for which `waiting` has a bit. */
DEVICE float *stack_top(const wh_attend_launch &a, unsigned waiting) {
    return a.stacks + block_number() * a.stack_floats +
           count_bits(waiting) * a.plan.most_rows * wh_state_floats(a.head.value_dim);
}

DEVICE float *partials_of(const wh_attend_launch &a, const wh_task *task) {
    return a.plan.partials + task->partial * wh_state_floats(a.head.value_dim);
}

/* Segments are folded along the plan's tree: `waiting` has a bit for each level at which a left
 * half lies on the stack. */
template <typename S>
DEVICE void attend_task(const wh_attend_launch &a, const wh_task *task, const wh_block *block) {
    int count = block->rows, first = warp_rows<S>::first_row();
    spans seen = spans_of(block_rows(), 0, count);
    wh_range own = spans_of(block_rows(), first, least(first + S::WARP_ROWS, count)).some;
    const wh_kv_tiles *tiles = a.tiles + (wh_place_of(&a.plan, block, 0).member - a.plan.members);
    pipeline<S> steps = {{a, tiles, block->kv_head, seen.some}};
    int start = seen.some.begin & -S::STEP;
    steps.fill(start);
    warp_rows<S> rows;
    for (unsigned waiting = 0;;) {
        rows.clear();
        unsigned segment = start / WH_SEGMENT, level = 1;
        for (int end = least((segment + 1) * WH_SEGMENT, seen.some.end); start < end;
             start += S::STEP)
            attend_step<S>(a, rows, steps.next(start), start, seen, own);
        rows.end_segment();
        bool is_last = start >= seen.some.end;
        for (; is_last ? waiting : segment & level; level *= 2) {
            if (!(waiting & level)) continue;
            waiting &= ~level;
            rows.template meet<false>(a.head, stack_top(a, waiting), count);
        }
        if (is_last) break;
        rows.template meet<true>(a.head, stack_top(a, waiting), count);
        waiting |= level;
    }
    if (task->partial < 0) rows.finish(a, block_rows(), count);
    else rows.template meet<true>(a.head, partials_of(a, task), count);
    await_copies<0>();
}

template <typename S> KERNEL(2) attend(ARGUMENT(wh_attend_launch) a) {
    const wh_plan &plan = a.plan;
    for (int share = block_number(); share < plan.share_count; share += block_count()) {
        for (int t = share ? plan.share_ends[share - 1] : 0; t < plan.share_ends[share]; t++) {
            const wh_task *task = &plan.tasks[t];
            const wh_block *block = &plan.blocks[task->block];
            load_rows<S>(a, task, block);
            attend_task<S>(a, task, block);
        }
    }
}

} // namespace

#define BUILT_FOR(key_width, value_width, row_tiles)                                               \
    {                                                                                              \
        (const void *)attend<sizes<WH_F16, key_width, value_width, row_tiles>>,                    \
            (const void *)attend<sizes<WH_BF16, key_width, value_width, row_tiles>>, key_width,    \
            value_width, sizes<WH_F16, key_width, value_width, row_tiles>::ROWS,                   \
            sizes<WH_F16, key_width, value_width, row_tiles>::STEP                                 \
    }

const wh_attend_kernel wh_attend_kernels[] = {
    BUILT_FOR(64, 64, 1),
    BUILT_FOR(64, 64, 2),
    BUILT_FOR(128, 128, 1),
    BUILT_FOR(128, 128, 2),
    BUILT_FOR(256, 256, 1),
    BUILT_FOR(576, 512, 1),
    {},
};
