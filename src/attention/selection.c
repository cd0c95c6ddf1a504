/* Checks and sorts a caller's lists of keys. */
#include <string.h>

#include "attention/lists.h"

/* A radix sort, a byte at a time, of numbers from 0 to `most`. spare is as long as they are. */
static void sort(int32_t *numbers, int count, int32_t most, int32_t *spare) {
    int32_t *from = numbers, *to = spare;
    for (int shift = 0; shift < 32 && most >> shift; shift += 8) {
        int starts[257] = {0};
        for (int i = 0; i < count; i++) starts[(from[i] >> shift & 255) + 1]++;
        for (int byte = 0; byte < 256; byte++) starts[byte + 1] += starts[byte];
        for (int i = 0; i < count; i++) to[starts[from[i] >> shift & 255]++] = from[i];
        int32_t *sorted = to;
        to = from, from = sorted;
    }
    if (from != numbers) memcpy(numbers, from, count * sizeof *numbers);
}

static wh_status refuse(const wh_reader *reader, int32_t index, const char *fault) {
    const wh_selection *s = &reader->call->plan->lists->selection;
    return WH_FAIL(WH_INVALID,
                   "the selection names %s %d %s (sequence %d of %d keys, head %d, query %d)",
                   s->key_block == 1 ? "key" : "block", index, fault, reader->member->sequence,
                   reader->member->keys, reader->first_head, reader->first_query);
}

static wh_status read_list(const wh_reader *reader) {
    const wh_list_plan *l = reader->call->plan->lists;
    const wh_selection *s = &l->selection;
    int head = s->per_query_head ? reader->first_head : reader->kv_head;
    int64_t first = reader->member->sequence * s->batch_stride + head * s->head_stride +
                    reader->block * s->block_stride;
    int32_t *indices = reader->list->indices, last = -1;
    int count = 0, blocks = (int)wh_ceil_div(reader->member->keys, s->key_block);
    bool rising = true;
    for (int i = 0; i < s->width && count < l->capacity; i++) {
        int32_t index = s->indices[first + i];
        if (index == -1) continue;
        if (index < 0) return refuse(reader, index, "below 0, where only -1 is padding");
        if (index >= blocks) return refuse(reader, index, "past the keys");
        rising &= index > last;
        indices[count++] = last = index;
    }
    reader->list->count = count;
    reader->list->has_every_key = false;
    if (rising) return WH_OK;
    sort(indices, count, blocks - 1, reader->table);
    for (int i = 1; i < count; i++)
        if (indices[i] == indices[i - 1]) return refuse(reader, indices[i], "twice");
    return WH_OK;
}

void wh_sort_selection(const wh_reader *reader) { read_list(reader); }

/* Of a caller's page table, only the entries that will be read are checked. */
static wh_status check_reader(const wh_attend_call *call, int64_t index, int worker) {
    wh_reader reader = wh_reader_of(call, index, worker);
    WH_TRY(read_list(&reader));
    const wh_member *member = reader.member;
    wh_range seen = wh_keys_seen(call->plan, member, reader.first_query,
                                 reader.first_query + reader.queries - 1);
    if (!call->source.tables)
        return wh_source_check(&call->source, member->sequence, member->keys, seen.begin, seen.end);
    int64_t key_block = call->plan->lists->selection.key_block;
    for (int i = 0; i < reader.list->count; i++) {
        int64_t key = reader.list->indices[i] * key_block;
        WH_TRY(wh_check_page_table(call->source.tables, call->source.page_tokens,
                                   call->source.page_count, member->sequence,
                                   wh_max(key, seen.begin), wh_min(key + key_block, seen.end), 1));
    }
    return WH_OK;
}

typedef struct selection_check {
    const wh_attend_call *call;
    atomic_bool failed;
} selection_check;

static void check_list(void *context, int64_t list, int worker) {
    selection_check *c = context;
    if (!c->failed && check_reader(c->call, list * c->call->plan->lists->runs, worker) != WH_OK)
        c->failed = true;
}

wh_status wh_check_selection(const wh_attend_call *call) {
    enum { INDEX_COST = 500 }; /* multiply-adds */
    const wh_list_plan *l = call->plan->lists;
    int64_t lists = l->readers / l->runs;
    selection_check c = {call};
    bool is_long = wh_threads_for(call->plan, (double)lists * l->selection.width * INDEX_COST) > 1;
    wh_parallel_for(is_long ? l->threads : 1, lists, check_list, &c);
    /* An error's message belongs to its thread, so this one finds the first fault again. */
    for (int64_t list = 0; c.failed && list < lists; list++)
        WH_TRY(check_reader(call, list * l->runs, 0));
    return WH_OK;
}
