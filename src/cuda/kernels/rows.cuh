/* Finds a task's or a row's prefix group, its keys and its states, among a launch's lists. */
#ifndef WH_CUDA_ROWS_CUH
#define WH_CUDA_ROWS_CUH

#include "cuda/kernels/warp.cuh"

DEVICE wh_range common(wh_range a, wh_range b) {
    return {most(a.begin, b.begin), least(a.end, b.end)};
}

template <typename T, typename Key>
DEVICE const T *last_up_to(int value, const T *sorted, int count, Key key) {
    ROLLED_FOR (int half; (half = count / 2); count -= half)
        if (key(sorted[half]) <= value) sorted += half;
    return sorted;
}

struct call_lists {
    const wh_attend_params &a;
    const char *base = open_lists(a.lists);

    DEVICE const wh_group_work *groups() const { return (const wh_group_work *)(base + a.groups); }
    DEVICE const wh_member *members() const { return (const wh_member *)(base + a.members); }

    /* The last prefix group whose first(group) is no more than `index`. */
    template <typename First> DEVICE const wh_group_work *group_with(int index, First first) const {
        return last_up_to(index, groups(), a.plan.group_count, first);
    }

    /* Rows count from the batch's first. */
    DEVICE wh_place place_of(const wh_group_work *group, int kv_head, int row) const {
        const wh_member *member = last_up_to(row, members() + group->member, group->members,
                                             [](const wh_member &m) { return m.first_row; });
        return wh_place_in(&a.plan, member, kv_head, row - member->first_row);
    }

    DEVICE wh_range keys_seen(const wh_place &p) const {
        return wh_keys_seen(&a.plan, p.member, p.query, p.query);
    }

    /* The row's state that covers this key. */
    DEVICE float *state_of(const wh_group_work *group, int kv_head, int row, int key) const {
        int shift = a.division.state_shift, index = (key >> shift) - (group->keys.begin >> shift);
        int64_t state = group->first_state + row - group->first_row +
                        ((int64_t)kv_head * group->states + index) * group->rows;
        return a.states + state * wh_stored_state_floats(a.head.value_dim);
    }
};

/* The blocks of one piece are neighbours, since they read the same keys. The last rows come first,
 * since in a causal call they take longest. */
struct task {
    const wh_group_work *group;
    bool is_whole = group->is_whole;
    int kv_head, first_row, rows;
    wh_range keys, common_keys; /* that some row sees, and that all do */

    DEVICE task(const call_lists &lists, int index, int block_rows)
        : group(lists.group_with(index, [](const wh_group_work &p) { return p.first_task; })) {
        const wh_attend_params &a = lists.a;
        unsigned within = index - group->first_task, pieces = within / group->blocks;
        int row = (group->blocks - 1 - (within - pieces * group->blocks)) * block_rows;
        kv_head = pieces / group->pieces;
        first_row = group->first_row + row;
        rows = least(block_rows, group->rows - row);
        keys = group->keys;
        if (!is_whole) {
            int begin = (keys.begin & -(1 << a.division.state_shift)) +
                        (pieces - kv_head * group->pieces) * a.division.piece_keys;
            keys = common(keys, {begin, begin + a.division.piece_keys});
        }
        common_keys = group->common_keys;
        if (group->blocks > 1 && !group->is_prefix) {
            const wh_member *member = lists.members() + group->member;
            int first = row / a.plan.heads_per_kv, last = (row + rows - 1) / a.plan.heads_per_kv;
            keys = common(keys, wh_keys_seen(&a.plan, member, first, last));
            common_keys = wh_keys_seen(&a.plan, member, last, first);
        }
        common_keys = common(common_keys, keys);
        group = uniform(group), is_whole = uniform(is_whole), kv_head = uniform(kv_head);
        first_row = uniform(first_row), rows = uniform(rows);
        keys = {uniform(keys.begin), uniform(keys.end)};
        common_keys = {uniform(common_keys.begin), uniform(common_keys.end)};
    }
};

#endif
