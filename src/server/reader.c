/* Reads queued requests, one at a time. */
#include "server/reader.h"

#include <string.h>

static problem read_body(const service *s, job *j) {
    if (j->abandoned) return PROBLEM_STOPPING;
    size_t length = evbuffer_get_length(j->body);
    const char *body = (char *)evbuffer_pullup(j->body, -1);
    if (length && !body) {
        wh_set_error("out of memory for the request");
        return PROBLEM_INTERNAL;
    }
    problem found = request_read(&j->request, s, body, length);
    evbuffer_drain(j->body, length);
    return found;
}

static void *read_jobs(void *context) {
    reader *r = context;
    while (!r->queue.closed) {
        job *j = job_queue_take(&r->queue, true);
        if (!j) continue;
        problem found = read_body(r->stepper->service, j);
        if (found) {
            job_fail(j, found);
            mailbox_post(r->stepper->mailbox, j);
            mailbox_ring(r->stepper->mailbox);
        } else {
            job_queue_put(&r->stepper->queue, j);
        }
    }
    return NULL;
}

wh_status reader_start(reader *r, stepper *next) {
    job_queue_open(&r->queue);
    r->stepper = next;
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
