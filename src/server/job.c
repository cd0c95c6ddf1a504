/* Jobs, and all the locking between the server's threads. */
#include "server/job.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"

wh_status job_open(job *j, bool chat, wh_list *body) {
    j->arrived = wh_seconds();
    j->request.chat = chat;
    j->body = *body;
    *body = (wh_list){0};
    j->events = evbuffer_new();
    j->posted_events = evbuffer_new();
    if (j->events && j->posted_events) return WH_OK;
    return WH_FAIL(WH_NO_MEMORY, "out of memory for the request");
}

void job_close(job *j) {
    request_free(&j->request);
    free(j->body.data);
    if (j->events) evbuffer_free(j->events);
    if (j->posted_events) evbuffer_free(j->posted_events);
}

void job_fail(job *j, problem kind) {
    snprintf(j->error, sizeof j->error, "%s", wh_last_error());
    j->progress = (job_progress){JOB_ENDED, kind};
}

/* ---- Queues ---- */

void job_queue_open(job_queue *q) {
    pthread_mutex_init(&q->lock, NULL);
    pthread_cond_init(&q->changed, NULL);
    STAILQ_INIT(&q->jobs);
}

void job_queue_free(job_queue *q) {
    pthread_cond_destroy(&q->changed);
    pthread_mutex_destroy(&q->lock);
}

void job_queue_put(job_queue *q, job *j) {
    pthread_mutex_lock(&q->lock);
    STAILQ_INSERT_TAIL(&q->jobs, j, queue_link);
    pthread_mutex_unlock(&q->lock);
    pthread_cond_signal(&q->changed);
}

job *job_queue_take(job_queue *q, bool wait) {
    pthread_mutex_lock(&q->lock);
    while (wait && STAILQ_EMPTY(&q->jobs) && !q->woken && !q->closed)
        pthread_cond_wait(&q->changed, &q->lock);
    q->woken = false;
    job *j = STAILQ_FIRST(&q->jobs);
    if (j) STAILQ_REMOVE_HEAD(&q->jobs, queue_link);
    pthread_mutex_unlock(&q->lock);
    return j;
}

bool job_queue_remove(job_queue *q, job *j) {
    pthread_mutex_lock(&q->lock);
    job *found = STAILQ_FIRST(&q->jobs);
    while (found && found != j) found = STAILQ_NEXT(found, queue_link);
    if (found) STAILQ_REMOVE(&q->jobs, j, job, queue_link);
    pthread_mutex_unlock(&q->lock);
    return found != NULL;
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

wh_status mailbox_open(mailbox *m) {
    pthread_mutex_init(&m->lock, NULL);
    STAILQ_INIT(&m->jobs);
    m->bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    return m->bell >= 0 ? WH_OK : WH_FAIL(WH_IO, "cannot make an eventfd: %s", strerror(errno));
}

void mailbox_free(mailbox *m) {
    if (m->bell >= 0) close(m->bell);
    pthread_mutex_destroy(&m->lock);
}

void mailbox_post(mailbox *m, job *j) {
    pthread_mutex_lock(&m->lock);
    evbuffer_add_buffer(j->posted_events, j->events);
    j->posted_progress = j->progress;
    if (!j->in_mailbox) STAILQ_INSERT_TAIL(&m->jobs, j, mailbox_link);
    j->in_mailbox = true;
    pthread_mutex_unlock(&m->lock);
}

void mailbox_ring(mailbox *m) { eventfd_write(m->bell, 1); }

job *mailbox_take(mailbox *m, struct evbuffer *events, job_progress *progress) {
    pthread_mutex_lock(&m->lock);
    job *j = STAILQ_FIRST(&m->jobs);
    if (j) {
        STAILQ_REMOVE_HEAD(&m->jobs, mailbox_link);
        j->in_mailbox = false;
        evbuffer_add_buffer(events, j->posted_events);
        *progress = j->posted_progress;
    }
    pthread_mutex_unlock(&m->lock);
    return j;
}
