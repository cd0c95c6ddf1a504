/* Puts together the rows that several tasks had a part in. A warp takes a strip of one row. */
#include "cuda/kernels/states.cuh"

namespace {

constexpr int LANE_COLUMNS = WH_MERGE_STRIP / WH_WARP;

struct alignas(WH_CHUNK) columns {
    float x[LANE_COLUMNS];
};

struct node {
    int segment;
    float largest, sum;
    columns values;
};

/* Folds nodes of the segment tree that arrive from right to left. */
struct folder {
    float scale_log2;
    int count;
    node nodes[32];

    DEVICE void fold_top() {
        node left = nodes[--count], &right = nodes[count - 1];
        folding fold(left.largest, right.largest, scale_log2);
        right = {left.segment, fold.largest, fold(left.sum, right.sum), right.values};
        UNROLLED_FOR (int i = 0; i < LANE_COLUMNS; i++)
            right.values.x[i] = fold(left.values.x[i], right.values.x[i]);
    }

    DEVICE void add(const node &next) {
        if (next.sum == 0 && count) return;
        while (count > 1 &&
               wh_tree_joins(nodes[count - 2].segment, nodes[count - 1].segment, next.segment))
            fold_top();
        nodes[count++] = next;
    }
};

/* Several nodes are read at once, so that their trips to memory overlap. */
DEVICE void add_block(const wh_attend_launch &a, const wh_block *block, int row, int column,
                      folder &f) {
    constexpr int AT_ONCE = 8;
    for (int last = block->tasks - 1; last >= 0; last -= AT_ONCE) {
        node nodes[AT_ONCE];
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++) {
            const wh_task *task = &a.plan.tasks[block->first_task + wh_max(last - i, 0)];
            const float *state = a.plan.partials + (task->partial + row - block->first_row) *
                                                       wh_state_floats(a.head.value_dim);
            nodes[i] = {task->begin / WH_SEGMENT, state[WH_STATE_MAX], state[WH_STATE_SUM],
                        *(const columns *)(state + WH_STATE_VALUES + column)};
        }
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
            if (i <= last) f.add(nodes[i]);
    }
}

DEVICE void merge_columns(const wh_attend_launch &a, const wh_block *block, int r, int column) {
    const wh_plan &plan = a.plan;
    wh_block_row described = describe_row(a, block, r);
    int row = block->first_row + r;
    folder f;
    f.scale_log2 = a.head.scale_log2, f.count = 0;
    for (int p = block->party; p >= 0; p = plan.parties[p].parent)
        add_block(a, wh_block_holding(&plan, p, block->kv_head, row), row, column, f);
    while (f.count > 1) f.fold_top();
    node whole = f.nodes[0];
    finishing write(a, described, column, whole.largest, whole.sum);
    UNROLLED_FOR (int i = 0; i < LANE_COLUMNS; i += 2)
        write(i, whole.values.x[i], whole.values.x[i + 1]);
}

KERNEL(1) merge(ARGUMENT(wh_attend_launch) a) {
    const wh_plan &plan = a.plan;
    int strips = wh_merge_strips(a.head.value_dim), each = plan.most_merged_rows * strips;
    for (int64_t i = block_number() * WH_WARPS + warp_number(); i < plan.merge_count * each;
         i += block_count() * WH_WARPS) {
        const wh_block *block = &plan.blocks[plan.merges[i / each]];
        int strip = i % each, r = strip / strips;
        int column = strip % strips * WH_MERGE_STRIP + lane_number() * LANE_COLUMNS;
        if (r < block->rows && column < a.head.value_dim) merge_columns(a, block, r, column);
    }
}

} // namespace

const void *const wh_merge_kernel = (const void *)merge;
