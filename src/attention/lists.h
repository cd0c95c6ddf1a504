/* Queries that read only a list of their keys: a caller's selection, or the pages that sparse
 * decoding chooses.
 *
 * A list is sorted, and its keys are numbered from 0 as if there were no others. The usual kernel
 * then runs on a page table that has just those keys, so time follows the list.
 *
 *   A reader is a run of query rows that share a list and a KV head.
 *   With few readers, each is cut into parts, at nodes of the segment tree, for threads to share.
 */
#ifndef WH_ATTENTION_LISTS_H
#define WH_ATTENTION_LISTS_H

#include "attention/call.h"
#include "base/parallel.h"
#include "kernels/scan.h"

typedef struct wh_listed_sequence {
    wh_member member; /* with all its queries */
    int first_query;  /* of those that have lists */
    int blocks;       /* of such queries */
    int64_t first_reader;
} wh_listed_sequence;

/* A reader's memory while it runs. */
typedef struct wh_list {
    _Alignas(WH_LINE) wh_progress stage;
    atomic_int scanned, attended; /* parts */
    bool has_every_key;           /* and then no indices */
    int count;
    int32_t *indices; /* [capacity], rising; each names key_block keys */
    float *states;    /* [parts][rows][wh_state_floats], if it has several parts */

    /* Only for sparse decoding, whose indices leave out the tiles that are always read. */
    bool seems_flat;
    atomic_bool is_uneven;    /* a part has found that it is not */
    float *kept_states;       /* [rows][wh_state_floats], over the tiles that are always read */
    int64_t kept_keys;        /* summed over the rows */
    char *queries;            /* as in wh_scan */
    wh_tile_weights *weights; /* [capacity][runs of rows] */
} wh_list;

typedef struct wh_list_plan {
    /* With its defaults filled in. Sparse decoding has no indices, and blocks of one tile. */
    wh_selection selection;
    int list_heads;     /* the query heads that share a list */
    int rows, runs;     /* a block of queries has `runs` readers of at most `rows` rows */
    int capacity;       /* the most indices of a list */
    int64_t readers;    /* sequence by sequence, then by head, block and run */
    int64_t dense_keys; /* seen by the rows that are meant to be sparse, but have no list */
    int threads, parts;

    wh_listed_sequence *sequences; /* [batch] */
    wh_list *lists;                /* one for each reader if it has parts, or else each worker */
    wh_job_offsets job;            /* in a worker's memory, which has job.bytes in all */
    size_t table_offset;           /* there too: int32_t[keys, values][table_entries] */
    int table_entries;
    char *workers;
} wh_list_plan;

/* A reader, as one worker sees it. */
typedef struct wh_reader {
    const wh_attend_call *call;
    const wh_member *member;
    int kv_head, first_head;  /* of the heads that share its list */
    int block;                /* counted from the sequence's first that has a list */
    int first_query, queries; /* of that block */
    int first_row, rows;      /* among the block's */
    wh_list *list;
    char *scratch;
    int32_t *table; /* in scratch */
} wh_reader;

static inline wh_place wh_reader_place(const wh_reader *reader, int row) {
    int heads = reader->call->plan->lists->list_heads;
    row += reader->first_row;
    return (wh_place){reader->member, reader->first_query + row / heads,
                      reader->first_head + row % heads, reader->first_head};
}

/* ---- plan_lists.c ---- */

/* Checks a description's selection and its sparse share. */
wh_status wh_check_lists(const wh_attention_desc *desc);

/* Takes the queries that have lists away from the members, which are still in the batch's order,
 * and plans their work. */
wh_status wh_plan_lists(wh_plan *plan);

/* ---- reader.c ---- */

/* It may have no rows, in a sequence's last block. */
wh_reader wh_reader_of(const wh_attend_call *call, int64_t index, int worker);

/* Checks that a page table of int32_t can reach every row of the call's row pages. */
wh_status wh_check_table_range(const wh_attend_call *call);

/* A job in the reader's scratch memory, whose rows[reader->rows] see a list's keys, or all if it is
 * NULL. It has its begin and end, in the list's numbering, but no tiles yet. Adds to *keys. */
wh_attend_job wh_reader_job(const wh_reader *reader, const wh_key_list *list, wh_row *rows,
                            wh_keys_read *keys);

/* Runs such a job on this range of its keys. */
void wh_attend_listed(const wh_reader *reader, wh_attend_job *job, wh_range keys);

/* ---- selection.c ---- */

/* Checks every list of the call's selection, and the pages that they name. */
wh_status wh_check_selection(const wh_attend_call *call);

/* Fills in the reader's list from the selection. */
void wh_sort_selection(const wh_reader *reader);

/* ---- sparse.c: the steps that fill in a sparse reader's list ---- */

/* The parts may run side by side. */
void wh_begin_scan(const wh_reader *reader);
void wh_scan_part(const wh_reader *reader, int part, int parts);
void wh_end_scan(const wh_reader *reader);

/* ---- run_lists.c ---- */

/* Checks what the lists need of the call, and then runs them. */
wh_status wh_run_lists(const wh_attend_call *call);

#endif
