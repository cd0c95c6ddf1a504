/* The one user of the engine: it submits jobs, steps, and posts their events. */
#ifndef WH_SERVER_STEPPER_H
#define WH_SERVER_STEPPER_H

#include "server/job.h"
#include "server/metrics.h"

typedef struct stepper {
    const service *service;
    metrics *metrics;
    mailbox *mailbox;
    /* Jobs that have been read. Wake it after a change to a job's flags, or to `cut_short`. */
    job_queue queue;
    atomic_bool cut_short; /* every job, present or to come, ends with an error */
} stepper;

/* Returns once the queue is closed, with none of its requests left in the engine. */
void stepper_run(stepper *s);

#endif
