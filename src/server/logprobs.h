/* One choice's logprobs, in the shape of a chat or of a completion. They are kept as numbers, which
 * take a sixth of the room of their JSON, until the client is ready for them. */
#ifndef WH_SERVER_LOGPROBS_H
#define WH_SERVER_LOGPROBS_H

#include <event2/buffer.h>

#include "writehead/engine.h"

/* Set the first four fields, and leave the rest zero. */
typedef struct logprobs {
    const wh_tokenizer *tokenizer;
    bool chat;
    int most_top, most_tokens; /* alternatives for a token, and tokens in all */

    char *rows; /* [room], one for each token */
    int count, room;
    int list, row; /* where the writing goes on */
} logprobs;

/* Adds an event's token, which starts at `offset` characters. These return false if memory ran out.
 */
bool logprobs_add(logprobs *l, const wh_event *event, size_t offset);

/* Adds a completion's first prompt token, which has no logprob. */
bool logprobs_add_first(logprobs *l, int32_t id);

/* Moves what was added into `output`, as one object. If the output reaches `limit` bytes first, it
 * sets *midway, and the next call goes on from there. */
bool logprobs_write(logprobs *l, struct evbuffer *output, size_t limit, bool *midway);

size_t logprobs_bytes(const logprobs *l);
void logprobs_free(logprobs *l);

#endif
