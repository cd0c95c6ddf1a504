/* One choice's logprobs, in the shape of a chat or of a completion. They are kept as numbers, which
 * take a sixth of the room of their JSON, until the client is ready for them. */
#ifndef WH_SERVER_LOGPROBS_H
#define WH_SERVER_LOGPROBS_H

#include "server/output.h"
#include "writehead/engine.h"

/* Set the first five fields, and leave the rest zero. */
typedef struct choice_logprobs {
    const wh_tokenizer *tokenizer;
    bool chat;
    int most_top, most_tokens; /* alternatives for a token, and tokens in all */
    int prompt_tokens; /* given room at once, so that their memory is counted before they come */

    char *rows; /* [room], one for each token */
    int count, room;
    int list, row; /* where the writing goes on */
} choice_logprobs;

/* Adds an event's token, which starts at `offset` characters. A top_count of -1 marks a prompt's
 * first token, which has no logprob. False if memory ran out. */
bool logprobs_add(choice_logprobs *l, const wh_event *event, size_t offset);

/* Moves what was added into `out`, as one object, and returns true. If `out` reaches `limit` bytes
 * first, it returns false, and the next call goes on from there. */
bool logprobs_write(choice_logprobs *l, text_output *out, size_t limit);

size_t logprobs_bytes(const choice_logprobs *l);
void logprobs_free(choice_logprobs *l);

#endif
