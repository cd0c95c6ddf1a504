/* Attention over a list of keys, as a job on a page table that has only those. */
#include <stdlib.h>

#include "attention/lists.h"

static const wh_listed_sequence *sequence_of(const wh_plan *plan, int64_t reader) {
    const wh_listed_sequence *first = plan->lists->sequences;
    for (int count = plan->desc.batch, half; (half = count / 2); count -= half)
        if (first[half].first_reader <= reader) first += half;
    return first;
}

wh_reader wh_reader_of(const wh_attend_call *call, int64_t index, int worker) {
    const wh_list_plan *l = call->plan->lists;
    const wh_listed_sequence *sequence = sequence_of(call->plan, index);
    int64_t own = index - sequence->first_reader;
    wh_reader r = {.call = call,
                   .member = &sequence->member,
                   .first_head = (int)(own / l->runs / sequence->blocks) * l->list_heads,
                   .block = (int)(own / l->runs % sequence->blocks),
                   .first_row = (int)(own % l->runs) * l->rows,
                   .list = &l->lists[l->parts > 1 ? index : worker],
                   .scratch = l->workers + worker * l->job.bytes};
    r.table = (int32_t *)(r.scratch + l->table_offset);
    r.kv_head = r.first_head / call->plan->heads_per_kv;
    r.first_query = sequence->first_query + r.block * l->selection.query_block;
    r.queries = (int)wh_min(l->selection.query_block, r.member->queries - r.first_query);
    r.rows = (int)wh_min(wh_max(r.queries * l->list_heads - r.first_row, 0), l->rows);
    return r;
}

/* How many of a list's keys come before `key`. */
static int keys_before(const wh_key_list *list, int key) {
    const int32_t *indices = list->indices;
    int count = list->count, key_block = list->key_block;
    int low = 0, index = key / key_block;
    for (int high = count; low < high;) {
        int middle = low + (high - low) / 2;
        if (indices[middle] < index) low = middle + 1;
        else high = middle;
    }
    return low * key_block + (low < count && indices[low] == index ? key % key_block : 0);
}

wh_attend_job wh_reader_job(const wh_reader *reader, const wh_key_list *list, wh_row *rows,
                            wh_keys_read *keys) {
    const wh_attend_call *call = reader->call;
    const wh_list_plan *l = call->plan->lists;
    wh_attend_job job = wh_job_in(reader->scratch, &l->job, &call->head, rows, reader->rows);
    job.begin = INT32_MAX;
    for (wh_row *row = rows; row < rows + reader->rows; row++) {
        wh_place p = wh_reader_place(reader, (int)(row - rows));
        wh_describe_row(call, &p, (wh_range){0, WH_MAX_TOKENS}, row);
        row->out = NULL;
        row->list = list;
        keys->seen += wh_max(row->end - row->begin, 0);
        if (row > rows && row->position == row[-1].position) {
            row->begin = row[-1].begin, row->end = row[-1].end;
        } else if (list) {
            row->begin = keys_before(list, row->begin);
            row->end = keys_before(list, row->end);
        }
        if (row->begin >= row->end) continue;
        keys->read += row->end - row->begin;
        job.begin = (int)wh_min(job.begin, row->begin), job.end = (int)wh_max(job.end, row->end);
    }
    return job;
}

static int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : llabs(a); }

/* The pages of a list's table over rows: the longest runs of keys that lie in one block and in one
 * of the caller's pages. Their addresses are all multiples of one stride. */
static wh_tiles pages_for(wh_tiles rows, int key_block) {
    int tokens = (int)wh_max(gcd(key_block, rows.page_tokens), 1);
    int64_t within = tokens == rows.page_tokens ? 0 : tokens * rows.token_stride;
    rows.page_stride = wh_max(gcd(rows.page_stride, within), 1);
    rows.page_tokens = tokens;
    return rows;
}

wh_status wh_check_table_range(const wh_attend_call *call) {
    const wh_kv_source *source = &call->source;
    if (!source->kv->row_pages) return WH_OK;
    wh_tiles sides[2];
    wh_source_tiles(source, 0, 0, 0, &sides[0], &sides[1]);
    for (int i = 0; i < 2; i++) {
        double bytes = (double)llabs(sides[i].page_stride) * source->page_count +
                       (double)llabs(sides[i].token_stride) * source->page_tokens;
        int64_t stride = pages_for(sides[i], call->plan->lists->selection.key_block).page_stride;
        if (bytes / (double)stride > INT32_MAX)
            return WH_FAIL(WH_UNSUPPORTED,
                           "the row pages span over 2^31 of the selection's blocks");
    }
    return WH_OK;
}

/* Makes *tiles hold this range of a list's keys, through `table`. */
static void narrow(const wh_key_list *list, wh_range keys, wh_tiles *tiles, int32_t *table) {
    wh_tiles all = *tiles;
    if (!all.packed) *tiles = pages_for(all, list->key_block);
    int tokens = all.packed ? WH_TILE : tiles->page_tokens;
    for (int page = keys.begin / tokens; page <= (keys.end - 1) / tokens; page++) {
        int key = wh_listed_key(list, page * tokens);
        if (all.packed) table[page] = all.pages[key / WH_TILE];
        else table[page] = (int32_t)((wh_row_address(&all, key) - all.data) / tiles->page_stride);
    }
    tiles->pages = table;
}

void wh_attend_listed(const wh_reader *reader, wh_attend_job *job, wh_range keys) {
    const wh_attend_call *call = reader->call;
    const wh_kv_source *source = &call->source;
    keys = (wh_range){(int)wh_max(job->begin, keys.begin), (int)wh_min(job->end, keys.end)};
    for (wh_row *row = job->rows; row < job->rows + job->row_count; row++)
        row->begin = (int)wh_max(row->begin, keys.begin),
        row->end = (int)wh_min(row->end, keys.end);
    const wh_key_list *list = keys.begin < keys.end ? job->rows->list : NULL;
    if (keys.begin < keys.end)
        wh_source_tiles(source, reader->member->sequence, reader->member->earlier_keys,
                        reader->kv_head, &job->keys, &job->values);
    wh_picked picked = {list, job->keys, job->values, &source->keys,
                        source->latent ? NULL : &source->values};
    if (list && wh_picks_keys(call)) {
        job->picked = &picked;
        job->keys = job->values = (wh_tiles){0};
    } else if (list) {
        narrow(list, keys, &job->keys, reader->table);
        narrow(list, keys, &job->values, reader->table + call->plan->lists->table_entries);
    }
    call->plan->kernels->attend(job);
    job->picked = NULL;
}
