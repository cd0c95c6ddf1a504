/* How a block's threads go through a task together: they meet at a barrier as each stage arrives.
 * Steps count from the task's first, and the last stage has only the last step's values. */
#ifndef WH_CUDA_PIPELINE_CUH
#define WH_CUDA_PIPELINE_CUH

#include "cuda/kernels/copier.cuh"
#include "cuda/kernels/group.cuh"

template <wh_type TYPE> DEVICE bool is_finite(const char *elements) {
    constexpr uint32_t EXPONENTS = TYPE == WH_BF16 ? 0x7f807f80 : 0x7c007c00, SIGNS = 0x80008000;
    chunk c = *(const chunk *)elements;
    uint32_t carried = 0;
    UNROLLED_FOR (uint32_t pair : c.words) carried |= (pair & EXPONENTS) + (SIGNS - EXPONENTS);
    return !(carried & SIGNS);
}

/* A thread's part in filling the stages. One that helps takes only some of the quants. */
enum duty { WAITS, HELPS, COPIES };

template <typename S> struct pipeline {
    static constexpr int AHEAD = S::STAGES - 1, VALUE_BYTES = 2 * S::STEP * S::VALUE_WIDTH;

    const call_lists &lists;
    task t;
    int stage; /* the last to arrive; the stages go round from one task to the next */
    int first_key = t.keys.begin & -S::STEP;
    int steps = t.keys.begin < t.keys.end ? (t.keys.end - 1 - first_key) / S::STEP + 1 : 0;

    DEVICE pipeline(const call_lists &call, int index, int last_stage)
        : lists(call), t(call, index, S::ROWS), stage(last_stage) {}

    /* A task with no keys still hands on the next one's number. */
    DEVICE int last() const { return most(steps, 1); }
    DEVICE copier<S> source() const { return {lists, t}; } /* not kept, for registers are short */
    DEVICE int start_of(int step) const { return first_key + step * S::STEP; }

    /* Whether the step has keys of the task's that some row does not see. */
    DEVICE bool is_edge(int step) const {
        wh_range keys = common({start_of(step), start_of(step + 1)}, t.keys);
        return (unsigned)step < (unsigned)steps &&
               (keys.begin < t.common_keys.begin || keys.end > t.common_keys.end);
    }

    static DEVICE bool own_values_are_finite(char *values) {
        bool finite = true;
        ROLLED_FOR (int first = 0; first < VALUE_BYTES; first += 2 * S::COPIERS * WH_CHUNK)
            UNROLLED_FOR (int i = 0; i < 2; i++)
                finite &= is_finite<S::TYPE>(copier<S>::own_chunk(values) + first +
                                             i * S::COPIERS * WH_CHUNK);
        return finite;
    }

    /* A key that a row does not see has weight 0, but 0 times NaN or infinity is NaN. So such
     * values become 0, once spoil(key) has spoilt the rows that do see them. */
    template <duty DUTY, typename Spoil>
    DEVICE void take_out_non_finite(int step, Spoil spoil) const {
        constexpr int CHUNKS = S::VALUE_WIDTH / CHUNK_COLUMNS;
        char *values = S::values(stage);
        ROLLED_FOR (int i = 0; i < S::STEP * CHUNKS; i++)
            if (!is_finite<S::TYPE>(chunk_at<S::STEP>(values, i / CHUNKS, i % CHUNKS)))
                spoil(start_of(step) + i / CHUNKS);
        barrier();
        ROLLED_FOR (int at = 0; DUTY == COPIES && at < VALUE_BYTES; at += S::COPIERS * WH_CHUNK) {
            char *own = copier<S>::own_chunk(values) + at;
            if (!is_finite<S::TYPE>(own)) *(chunk *)own = {};
        }
        if constexpr (S::HOPPER) publish_to_products();
        barrier();
    }

    /* Waits for a step's stage. That of the step before is then free. */
    template <duty DUTY, typename Spoil> DEVICE void arrive(int step, Spoil spoil) {
        const wh_attend_params &a = lists.a;
        stage = S::after(stage);
        if (DUTY == COPIES && step == last() && thread_number() == S::THREADS - 1)
            S::next_task() = a.division.tasks > block_count()
                                 ? block_count() + count_up((int *)(a.lists.uploaded + a.tickets))
                                 : a.division.tasks;
        if constexpr (DUTY != WAITS) {
            await_copies<S::STAGES - 2>();
            if constexpr (S::QUANTIZED)
                if (steps) source().decode(stage, start_of(step));
            if constexpr (S::HOPPER) publish_to_products();
        }
        int valued = S::LATENT ? step : step - 1;
        if (!is_edge(valued)) return barrier();
        if (S::QUANTIZED) barrier(); /* other threads decoded the chunks that this one looks at */
        if (barrier_any(DUTY == COPIES && !own_values_are_finite(S::values(stage))))
            take_out_non_finite<DUTY>(valued, spoil);
    }

    template <duty DUTY> DEVICE void arrive(int step) {
        arrive<DUTY>(step, [](int) {});
    }

    /* The first stages are fetched while the task before may still use its last. */
    template <duty DUTY> DEVICE void copy_through(int until) {
        const char *query = DUTY == COPIES ? copier<S>::find_query(lists, t) : nullptr;
        await_earlier_kernels();
        if (DUTY == COPIES && steps) source().copy_queries(query, t.rows);
        ROLLED_FOR (int step = 0, to = stage; step <= until + AHEAD; step++) {
            if (step >= AHEAD) arrive<DUTY>(step - AHEAD);
            to = S::after(to);
            if (steps) source().fetch(to, start_of(step));
        }
    }

    /* The next step's, for warps that both copy and multiply. */
    DEVICE void fetch_ahead(int step) const {
        source().fetch(stage ? stage - 1 : S::STAGES - 1, start_of(step + AHEAD));
    }
};

#endif
