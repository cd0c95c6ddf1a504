/* Runs the readers of lists: each makes its list, and then attends to it.
 *
 * Readers that have parts go through those stages side by side, in one loop. A part waits only for
 * its own reader's earlier stages, and the last part to end a stage does what follows it. */
#include "attention/lists.h"

enum { NOT_BEGUN, SCANNING, LISTED }; /* a list's stages */

typedef struct list_run {
    const wh_attend_call *call;
    bool sparse;
    int scan_parts; /* of each reader */
    _Atomic int64_t read, seen;
} list_run;

/* A reader's parts are the nodes of the tree that have 2 ^ shift keys, and any of its own. */
typedef struct part_nodes {
    int shift, first, end;
} part_nodes;

static part_nodes nodes_for(const wh_attend_job *job, int parts) {
    if (job->begin >= job->end) return (part_nodes){.end = 1};
    int shift = __builtin_ctz(WH_SEGMENT);
    while (((job->end - 1) >> shift) - (job->begin >> shift) >= parts) shift++;
    return (part_nodes){shift, job->begin >> shift, ((job->end - 1) >> shift) + 1};
}

/* Folds nodes begin to end - 1 into the states of the first, which the others follow. */
static void fold_nodes(const wh_reader *reader, float *states, int begin, int end) {
    if (end - begin == 1) return;
    const wh_attend_call *call = reader->call;
    int split = wh_tree_split(begin, end), floats = wh_state_floats(call->head.value_dim);
    float *right = states + (int64_t)(split - begin) * reader->rows * floats;
    fold_nodes(reader, states, begin, split);
    fold_nodes(reader, right, split, end);
    for (int r = 0; r < reader->rows; r++)
        call->plan->kernels->fold(&call->head, states + r * floats, right + r * floats);
}

static void attend_part(list_run *run, const wh_reader *reader, int part) {
    const wh_attend_call *call = run->call;
    wh_list *list = reader->list;
    wh_row rows[WH_JOB_ROWS];
    wh_keys_read keys = {0};
    wh_key_list listed = {list->indices, list->count, call->plan->lists->selection.key_block};
    wh_attend_job job = wh_reader_job(reader, list->has_every_key ? NULL : &listed, rows, &keys);
    int parts = call->plan->lists->parts;
    if (list->has_every_key && parts > 2) parts = (parts + 1) / 2; /* such lists are alike */
    part_nodes nodes = nodes_for(&job, parts);
    int count = nodes.end - nodes.first, floats = wh_state_floats(call->head.value_dim);
    if (part >= count) return;
    float *states = count > 1 ? list->states : job.states;
    job.states = states + (int64_t)part * reader->rows * floats;
    int64_t begin = (int64_t)(nodes.first + part) << nodes.shift;
    wh_range own = {(int)begin, (int)wh_min(begin + (1LL << nodes.shift), job.end)};
    wh_attend_listed(reader, &job, own);
    if (count > 1 && ++list->attended < count) return;

    fold_nodes(reader, states, nodes.first, nodes.end);
    bool has_kept = run->sparse && !list->has_every_key;
    for (int r = 0; r < reader->rows; r++) {
        if (has_kept)
            call->plan->kernels->fold(&call->head, states + r * floats,
                                      list->kept_states + r * floats);
        wh_place p = wh_reader_place(reader, r);
        wh_finish_row(call, &p, states + r * floats);
    }
    if (!call->extras.keys_read) return;
    run->read += keys.read + (has_kept ? list->kept_keys : 0);
    run->seen += keys.seen;
}

static void run_whole(void *context, int64_t index, int worker) {
    list_run *run = context;
    wh_reader reader = wh_reader_of(run->call, index, worker);
    if (!reader.rows) return;
    if (run->sparse) {
        wh_begin_scan(&reader);
        wh_scan_part(&reader, 0, 1);
        wh_end_scan(&reader);
    } else {
        wh_sort_selection(&reader);
    }
    attend_part(run, &reader, 0);
}

/* The loop has every reader's beginning, then all the parts of their scans, and then the rest. */
static void run_part(void *context, int64_t index, int worker) {
    list_run *run = context;
    const wh_list_plan *l = run->call->plan->lists;
    int64_t scan = index - l->readers, rest = scan - l->readers * run->scan_parts;
    wh_reader reader = wh_reader_of(run->call,
                                    scan < 0   ? index
                                    : rest < 0 ? scan / run->scan_parts
                                               : rest / l->parts,
                                    worker);
    wh_list *list = reader.list;
    if (!reader.rows) return;
    if (scan < 0) {
        (run->sparse ? wh_begin_scan : wh_sort_selection)(&reader);
        wh_progress_set(&list->stage, run->sparse ? SCANNING : LISTED);
    } else if (rest < 0) {
        wh_progress_await(&list->stage, SCANNING);
        wh_scan_part(&reader, (int)(scan % run->scan_parts), run->scan_parts);
        if (++list->scanned < run->scan_parts) return;
        wh_end_scan(&reader);
        wh_progress_set(&list->stage, LISTED);
    } else {
        wh_progress_await(&list->stage, LISTED);
        attend_part(run, &reader, (int)(rest % l->parts));
    }
}

static wh_status check_selecting(const wh_attend_call *call) {
    WH_TRY(wh_check_table_range(call));
    return wh_check_selection(call);
}

static wh_status check_sparse(const wh_attend_call *call) {
    const wh_plan *plan = call->plan;
    if (!call->source.paged.layout.shape.sketch_bits)
        return WH_FAIL(WH_INVALID, "sparse needs pages that keep a sketch: set sketch_bits to 2");
    for (int b = 0; b < plan->desc.batch; b++) {
        const wh_listed_sequence *s = &plan->lists->sequences[b];
        if (!s->blocks) continue;
        wh_range seen = wh_keys_seen(plan, &s->member, s->first_query, s->member.queries - 1);
        WH_TRY(wh_source_check(&call->source, b, s->member.keys, seen.begin, seen.end));
    }
    return WH_OK;
}

wh_status wh_run_lists(const wh_attend_call *call) {
    const wh_list_plan *l = call->plan->lists;
    list_run run = {call, call->plan->desc.sparse > 0};
    WH_TRY(run.sparse ? check_sparse(call) : check_selecting(call));
    if (l->parts == 1) {
        wh_parallel_for(l->threads, l->readers, run_whole, &run);
    } else {
        run.scan_parts =
            run.sparse ? (int)wh_min(wh_ceil_div(l->threads, l->readers), l->parts) : 0;
        for (wh_list *list = l->lists; list < l->lists + l->readers; list++) {
            atomic_init(&list->stage, NOT_BEGUN);
            atomic_init(&list->scanned, 0);
            atomic_init(&list->attended, 0);
        }
        wh_parallel_for(l->threads, l->readers * (1 + run.scan_parts + l->parts), run_part, &run);
    }
    wh_keys_read *keys = call->extras.keys_read;
    if (keys) keys->read += run.read + l->dense_keys, keys->seen += run.seen + l->dense_keys;
    return WH_OK;
}
