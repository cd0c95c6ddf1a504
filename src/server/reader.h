/* A thread that parses and tokenizes requests, which neither the event loop nor the engine may wait
 * for. */
#ifndef WH_SERVER_READER_H
#define WH_SERVER_READER_H

#include "server/stepper.h"

typedef struct reader {
    job_queue queue;
    stepper *stepper; /* takes the jobs that are valid; the rest go to its mailbox */
    pthread_t thread;
    bool started;
} reader;

wh_status reader_start(reader *r, stepper *next);

/* Waits for the job in hand, and leaves the queued ones. A zeroed reader may be stopped. */
void reader_stop(reader *r);

#endif
