/* A thread that parses and tokenizes requests, which neither the event loop nor the engine may wait
 * for. */
#ifndef WH_SERVER_READER_H
#define WH_SERVER_READER_H

#include "server/job.h"

/* Set the first three fields, and leave the rest zero. */
typedef struct reader {
    const service *service;
    mailbox *mailbox;  /* gets each job back, as JOB_READ or JOB_ENDED */
    size_t json_bytes; /* the most that one body may be parsed into */
    job_queue queue;
    pthread_t thread;
    bool started;
} reader;

/* Lets readers see jansson run out of memory, which it reports as bad syntax. Call it before any
 * other thread uses jansson. */
void reader_watch_json(void);

wh_status reader_start(reader *r);

/* Waits for the job in hand, and leaves the queued ones. A zeroed reader may be stopped. */
void reader_stop(reader *r);

#endif
