/* One choice's logprobs, in the shape of a chat or of a completion. They are kept as JSON text, so
 * that ending a long answer takes no longer than ending a short one. */
#ifndef WH_SERVER_LOGPROBS_H
#define WH_SERVER_LOGPROBS_H

#include <event2/buffer.h>

#include "writehead/engine.h"

enum { LOGPROBS_MAX_LISTS = 4 };

/* Set the first two fields, and leave the lists zero. */
typedef struct logprobs {
    const wh_tokenizer *tokenizer;
    bool chat;
    struct evbuffer *lists[LOGPROBS_MAX_LISTS]; /* the items of each array, with commas between */
} logprobs;

/* Adds an event's token, which starts at `offset` characters. These return false if memory ran out.
 */
bool logprobs_add(logprobs *l, const wh_event *event, size_t offset);

/* Adds a completion's first prompt token, which has no logprob. */
bool logprobs_add_first(logprobs *l, int32_t id);

/* Moves what was added into `output`, as one object. */
bool logprobs_flush(logprobs *l, struct evbuffer *output);

void logprobs_free(logprobs *l);

#endif
