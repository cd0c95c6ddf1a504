/* Reads queued requests, one at a time. */
#include "server/reader.h"

#include <stdlib.h>

#include "server/footprint.h"

static _Thread_local bool is_reader, json_failed;

/* After one failure the request's other allocations fail too, or jansson would go on with a string
 * that it has lost part of. */
static void *allocate_json(size_t bytes) {
    void *data = json_failed ? NULL : malloc(bytes);
    json_failed = is_reader && !data;
    return data;
}

void reader_watch_json(void) { json_set_alloc_funcs(allocate_json, free); }

static problem read_body(const reader *r, job *j) {
    size_t tree_bytes = footprint_of_json(wh_list_span(&j->body));
    if (tree_bytes > r->json_bytes) {
        wh_set_error("the body has so many JSON values that they need %zu bytes of memory, but "
                     "this server's limit is %zu (half of --request-memory)",
                     tree_bytes, r->json_bytes);
        return PROBLEM_MEMORY;
    }
    json_failed = false;
    problem found = request_read(&j->request, r->service, j->body.data, j->body.bytes);
    if (!json_failed) return found;
    wh_set_error("out of memory for the body's JSON");
    return PROBLEM_MEMORY;
}

static void *read_jobs(void *context) {
    reader *r = context;
    is_reader = true;
    while (!r->queue.closed) {
        job *j = job_queue_take(&r->queue, true);
        if (!j) continue;
        problem found = read_body(r, j);
        free(j->body.data);
        j->body = (wh_list){0};
        if (found) job_fail(j, found);
        else j->progress.stage = JOB_READ;
        mailbox_post(r->mailbox, j);
        mailbox_ring(r->mailbox);
    }
    return NULL;
}

wh_status reader_start(reader *r) {
    job_queue_open(&r->queue);
    int error = pthread_create(&r->thread, NULL, read_jobs, r);
    r->started = !error;
    if (r->started) return WH_OK;
    job_queue_free(&r->queue);
    return WH_FAIL(WH_NO_MEMORY, "cannot start a thread: %s", strerror(error));
}

void reader_stop(reader *r) {
    if (!r->started) return;
    job_queue_close(&r->queue);
    pthread_join(r->thread, NULL);
    job_queue_free(&r->queue);
}
