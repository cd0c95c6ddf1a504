/* A request on its way between the threads, and the queues that carry it.
 *
 * The event loop makes a job and alone frees it. In between, one thread at a time works on it: a
 * reader, the event loop, then the stepper. Whichever posts it as read or as ended must not touch
 * it again. Once it has been read its request is constant, and the event loop uses that too. */
#ifndef WH_SERVER_JOB_H
#define WH_SERVER_JOB_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "server/request.h"

typedef enum job_stage { JOB_NEW, JOB_READ, JOB_RUNNING, JOB_ENDED } job_stage;

typedef struct job_progress {
    job_stage stage;
    problem problem;
} job_progress;

typedef struct job {
    double arrived;
    atomic_bool abandoned, paused; /* the event loop's word about the client */

    /* The working thread's. */
    wh_list body;
    request request;
    struct evbuffer *events; /* as in events.h */
    char error[2048];        /* the problem's message */
    job_progress progress;
    STAILQ_ENTRY(job) queue_link;

    /* The mailbox's. */
    struct evbuffer *posted_events;
    job_progress posted_progress;
    bool in_mailbox;
    STAILQ_ENTRY(job) mailbox_link;
} job;

/* Empties `body` into a zeroed job. Close it even after a failure. */
wh_status job_open(job *j, bool chat, wh_list *body);
void job_close(job *j);

/* Ends the job with an error, whose message is wh_last_error(). */
void job_fail(job *j, problem kind);

/* ---- To a working thread ---- */

typedef struct job_queue {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    STAILQ_HEAD(, job) jobs;
    bool woken;
    atomic_bool closed;
} job_queue;

void job_queue_open(job_queue *q);
void job_queue_free(job_queue *q);
void job_queue_put(job_queue *q, job *j);

/* The oldest job, or NULL. With `wait`, NULL comes only after a wake or a close. */
job *job_queue_take(job_queue *q, bool wait);

/* False if the job is no longer in the queue. */
bool job_queue_remove(job_queue *q, job *j);

void job_queue_wake(job_queue *q);
void job_queue_close(job_queue *q);

/* ---- Back to the event loop ---- */

typedef struct mailbox {
    pthread_mutex_t lock;
    STAILQ_HEAD(, job) jobs;
    int bell; /* an eventfd */
} mailbox;

/* Free it even after a failure. */
wh_status mailbox_open(mailbox *m);
void mailbox_free(mailbox *m);

/* Hands over the job's events and progress. The event loop is not woken until the bell is rung. */
void mailbox_post(mailbox *m, job *j);
void mailbox_ring(mailbox *m);

/* A job with news, whose events are moved to `events`; NULL if there is none. */
job *mailbox_take(mailbox *m, struct evbuffer *events, job_progress *progress);

#endif
