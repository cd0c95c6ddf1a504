/* Puts together the rows that several tasks had a part in. A thread takes a column. */
#include "cuda/kernels/states.cuh"

namespace {

struct node {
    int segment;
    float largest, sum, value;
};

/* Folds nodes of the segment tree that arrive from right to left. */
struct folder {
    float scale_log2;
    int count;
    node nodes[32];

    DEVICE void fold_top() {
        const node &left = nodes[--count], &right = nodes[count - 1];
        folding fold(left.largest, right.largest, scale_log2);
        nodes[count - 1] = {left.segment, fold.largest, fold(left.sum, right.sum),
                            fold(left.value, right.value)};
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
                        state[WH_STATE_VALUES + column]};
        }
        UNROLLED_FOR (int i = 0; i < AT_ONCE; i++)
            if (i <= last) f.add(nodes[i]);
    }
}

KERNEL(1) merge(ARGUMENT(wh_attend_launch) a) {
    const wh_plan &plan = a.plan;
    for (int64_t i = block_number(); i < plan.merge_count * plan.most_merged_rows;
         i += block_count()) {
        const wh_block *block = &plan.blocks[plan.merges[i / plan.most_merged_rows]];
        int r = i % plan.most_merged_rows, row = block->first_row + r;
        if (r >= block->rows) continue;
        wh_block_row described = describe_row(a, block, r);
        for (int column = thread_number(); column < a.head.value_dim; column += WH_THREADS) {
            folder f;
            f.scale_log2 = a.head.scale_log2, f.count = 0;
            for (int p = block->party; p >= 0; p = plan.parties[p].parent)
                add_block(a, wh_block_holding(&plan, p, block->kv_head, row), row, column, f);
            while (f.count > 1) f.fold_top();
            finish(a, described, column, f.nodes[0].largest, f.nodes[0].sum, f.nodes[0].value);
        }
    }
}

} // namespace

const void *const wh_merge_kernel = (const void *)merge;
