/* Puts together the rows that several tasks had a part in. A thread takes a quad of one row's
 * columns in one segment at a time, and those of the first way then fold the ways' segments. */
#include "cuda/kernels/rows.cuh"
#include "cuda/kernels/states.cuh"

namespace {

struct quad_state {
    totals of_row;
    quad values = {};

    DEVICE void add(const quad_state &right) {
        folding fold;
        of_row = fold.join(of_row, right.of_row);
        values = fold(values, right.values);
    }
};

static_assert(sizeof(quad_state) == WH_MERGE_SHARED_BYTES / WH_MERGE_THREADS,
              "each thread has a quad_state");

/* A quad of a row, and the stored states of one of its segments. */
struct merging {
    const call_lists &lists;
    const wh_attend_params &a = lists.a;
    const wh_group_work *group;
    int kv_head, row, column;
    wh_place place;
    wh_range seen;

    const float *first_state;
    int64_t stride;
    int count;

    DEVICE merging(const call_lists &call, int merged_row, int first_column)
        : lists(call), column(first_column) {
        group =
            lists.group_with(merged_row, [](const wh_group_work &p) { return p.first_merged_row; });
        unsigned within = merged_row - group->first_merged_row;
        kv_head = within / group->rows, row = group->first_row + within % group->rows;
        place = lists.place_of(group, kv_head, row);
        seen = lists.keys_seen(place);
    }

    DEVICE int segment_keys() const { return WH_SEGMENT_STEPS << a.division.step_shift; }

    DEVICE void find_segment(int start) {
        wh_range keys = common(seen, {start, start + segment_keys()});
        const wh_group_work *holder = group;
        while (holder->parent >= 0 && start < holder->keys.begin)
            holder = lists.groups() + holder->parent;
        int shift = a.division.state_shift;
        count = keys.begin < keys.end ? ((keys.end - 1) >> shift) - (keys.begin >> shift) + 1 : 0;
        first_state = count ? lists.state_of(holder, kv_head, row, keys.begin) : nullptr;
        stride = (int64_t)holder->rows * wh_stored_state_floats(a.head.value_dim);
    }

    DEVICE quad_state state(int i) const {
        const float *at = first_state + i * stride;
        return {*(const totals *)at, *(const quad *)(at + WH_STATE_HEAD + column)};
    }

    /* All are read first, so that their trips to memory overlap. */
    DEVICE quad_state fold_segment() const {
        if (count <= 1) return count ? state(0) : quad_state{};
        quad_state steps[WH_SEGMENT_STEPS];
        UNROLLED_FOR (int i = 0; i < WH_SEGMENT_STEPS; i++)
            if (i < count) steps[i] = state(i);
        UNROLLED_FOR (int i = 1; i < WH_SEGMENT_STEPS; i++) steps[0].add(steps[i]);
        return steps[0];
    }

    DEVICE void finish(const quad_state &whole) const {
        finishing out(a, place, (column & -16) + column % 16 / 2, whole.of_row);
        auto pair = [&](int n, int i) { return whole.values.x[2 * n + i]; };
        if (a.out.type == WH_F16) out.write<WH_F16, 2, 8>(pair);
        else out.write<WH_BF16, 2, 8>(pair);
    }
};

DEVICE quad_state fold_row(merging &m, int way, int lanes) {
    const wh_attend_params &a = m.a;
    int ways = a.division.merge_ways, segment = m.segment_keys();
    quad_state *states = (quad_state *)shared_memory(), whole;
    for (int start = m.seen.begin & -segment;;) {
        m.find_segment(start + way * segment);
        await_earlier_kernels();
        states[thread_number()] = m.fold_segment();
        start = least(start + ways * segment, WH_MAX_TOKENS);
        bool has_more = barrier_any(start < m.seen.end);
        if (way == 0) {
            for (int w = 0; w < ways; w++) whole.add(states[w * lanes + thread_number()]);
        }
        barrier();
        if (!has_more) return whole;
    }
}

KERNEL(WH_MERGE_THREADS) merge(ARGUMENT(wh_attend_params) a) {
    call_lists lists = {a};
    int lanes = WH_MERGE_THREADS / a.division.merge_ways, way = thread_number() / lanes;
    int quads = wh_state_quads(a.head.value_dim);
    int64_t total = (int64_t)a.division.merged_rows * quads;
    for (int64_t first = block_number() * lanes; first < total; first += block_count() * lanes) {
        int64_t own = first + thread_number() % lanes, i = wh_min(own, total - 1);
        merging m(lists, i / quads, i % quads * WH_QUAD);
        quad_state whole = fold_row(m, way, lanes);
        if (way == 0 && own < total) m.finish(whole);
    }
}

} // namespace

const void *const wh_merge_kernel = (const void *)merge;
