/* Jobs, and the locking with which they pass between the server's threads. */
#include "server/job.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"

wh_status job_open(server_job *j, wh_list *body) {
    j->arrived = wh_seconds();
    j->body = *body;
    *body = (wh_list){0};
    j->events = evbuffer_new();
    j->posted_events = evbuffer_new();
    j->taken_events = evbuffer_new();
    if (j->events && j->posted_events && j->taken_events) return WH_OK;
    return WH_FAIL(WH_NO_MEMORY, "out of memory for the request");
}

void job_close(server_job *j) {
    request_free(&j->request);
    free(j->body.data);
    if (j->events) evbuffer_free(j->events);
    if (j->posted_events) evbuffer_free(j->posted_events);
    if (j->taken_events) evbuffer_free(j->taken_events);
}

void job_fail(server_job *j, problem kind) {
    snprintf(j->error, sizeof j->error, "%s", wh_last_error());
    j->progress = (job_progress){JOB_ENDED, kind};
}

/* ---- Queues ---- */

void job_queue_init(job_queue *q) {
    *q = (job_queue){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
                     TAILQ_HEAD_INITIALIZER(q->jobs)};
}

void job_queue_put(job_queue *q, server_job *j) {
    pthread_mutex_lock(&q->lock);
    TAILQ_INSERT_TAIL(&q->jobs, j, link);
    j->in_queue = true;
    pthread_mutex_unlock(&q->lock);
    pthread_cond_signal(&q->changed);
}

static bool remove_locked(job_queue *q, server_job *j) {
    if (!j || !j->in_queue) return false;
    TAILQ_REMOVE(&q->jobs, j, link);
    j->in_queue = false;
    return true;
}

server_job *job_queue_take(job_queue *q, bool wait) {
    pthread_mutex_lock(&q->lock);
    while (wait && TAILQ_EMPTY(&q->jobs) && !q->woken && !q->closed)
        pthread_cond_wait(&q->changed, &q->lock);
    q->woken = false;
    server_job *j = TAILQ_FIRST(&q->jobs);
    remove_locked(q, j);
    pthread_mutex_unlock(&q->lock);
    return j;
}

bool job_queue_remove(job_queue *q, server_job *j) {
    pthread_mutex_lock(&q->lock);
    bool removed = remove_locked(q, j);
    pthread_mutex_unlock(&q->lock);
    return removed;
}

void job_queue_wake(job_queue *q) {
    pthread_mutex_lock(&q->lock);
    q->woken = true;
    pthread_mutex_unlock(&q->lock);
    pthread_cond_signal(&q->changed);
}

void job_queue_close(job_queue *q) {
    q->closed = true;
    job_queue_wake(q);
}

/* ---- The mailbox ---- */

void mailbox_post(job_mailbox *m, server_job *j) {
    pthread_mutex_lock(&m->lock);
    evbuffer_add_buffer(j->posted_events, j->events);
    j->posted_progress = j->progress;
    if (!j->in_mailbox) STAILQ_INSERT_TAIL(&m->jobs, j, mailbox_link);
    j->in_mailbox = true;
    pthread_mutex_unlock(&m->lock);
}

server_job *mailbox_take(job_mailbox *m) {
    pthread_mutex_lock(&m->lock);
    server_job *j = STAILQ_FIRST(&m->jobs);
    if (j) {
        STAILQ_REMOVE_HEAD(&m->jobs, mailbox_link);
        j->in_mailbox = false;
        evbuffer_add_buffer(j->taken_events, j->posted_events);
        j->taken_progress = j->posted_progress;
    }
    pthread_mutex_unlock(&m->lock);
    return j;
}
