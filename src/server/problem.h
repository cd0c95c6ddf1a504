/* Why a request was not answered, in OpenAI's error shape. */
#ifndef WH_SERVER_PROBLEM_H
#define WH_SERVER_PROBLEM_H

#include <event2/buffer.h>

#include "writehead/base.h"

typedef enum problem {
    PROBLEM_NONE = 0,
    PROBLEM_INVALID,
    PROBLEM_UNSUPPORTED,
    PROBLEM_CONTEXT,
    PROBLEM_KEY,
    PROBLEM_WEB_PAGE,
    PROBLEM_MODEL,
    PROBLEM_PATH,
    PROBLEM_METHOD,
    PROBLEM_BODY_SIZE,
    PROBLEM_QUEUE,
    PROBLEM_INTERNAL,
    PROBLEM_CONNECTIONS,
    PROBLEM_MEMORY,
    PROBLEM_STOPPING,
    PROBLEM_COUNT,
} problem;

typedef struct problem_info {
    int status;
    const char *reason; /* the words of the status line */
    const char *code;
} problem_info;

const problem_info *problem_get_info(problem kind);

/* Appends {"error": ...}. If the message starts with a name in single quotes, that is its param. */
void problem_write(struct evbuffer *buffer, problem kind, const char *message);

#endif
