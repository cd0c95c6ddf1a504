/* What an engine, its requests and their choices hold. Only this folder sees it. */
#ifndef WH_ENGINE_STATE_H
#define WH_ENGINE_STATE_H

#include "base/memory.h"
#include "cache/list.h"
#include "engine/answer_text.h"
#include "engine/sampler.h"

/* The share of the engine that one request has, or several that were submitted together. */
typedef struct wh_allowance {
    int owners;            /* the requests; the last to be released frees it */
    int running, limit;    /* choices; those that run beyond the limit are surplus */
    int counted;           /* scratch for one pass over the running choices */
    int64_t prompt_tokens; /* of the prompts that are not done */
} wh_allowance;

/* One answer to a request. It is running while it has a sequence. Without one it is in the waiting
 * list, unless it has not begun, has finished or is paused. */
typedef struct wh_choice {
    wh_link link; /* all NULL while it is in no list */
    wh_request *request;
    int index;
    bool finished;

    int32_t *tokens; /* [token_room]: the prompt, and then the answer */
    int token_count; /* 0 until it begins: the first at once, the others after the prompt */
    int token_room;
    wh_history history;
    uint64_t random;
    wh_answer_text *text; /* NULL without a tokenizer */

    wh_sequence *sequence;
    int held;    /* the tokens that the sequence has */
    int indexed; /* the sequence's pages that have been offered to the prefix index */
    int feed;    /* the tokens that the step in hand adds to it; 0 if it has to await its turn */
    /* The tokens to compute before its next one, or before that of a follower. */
    int64_t distance;
    int64_t retry_at; /* it found no room, and is tried again when room_changes reaches this */
    bool passed;      /* it started while an older choice waited for room */
    bool yields;      /* scratch: the choice that is being started may preempt it */
} wh_choice;

struct wh_request {
    wh_link link; /* in the engine's open, ending or ended list */
    wh_engine *engine;
    wh_allowance *allowance;
    int64_t arrival;
    wh_request_desc desc; /* a copy, with its defaults filled in and its arrays after the choices */
    wh_finish at_limit;   /* why an answer ends that reaches desc.max_tokens */
    wh_request_usage usage;
    int scored;    /* the prompt's first token whose logprob is still owed, or its count */
    int reused;    /* the fewest of the prompt's tokens that any of its starts has found */
    int answering; /* the choices that have not finished */
    bool spells_control_tokens, prompt_done, paused, ended;
    wh_status status;
    char *error; /* NULL unless it failed and there was memory to say why */
    wh_choice choices[];
};

struct wh_engine {
    const wh_model *model;
    const wh_model_info *model_info;
    const wh_tokenizer *tokenizer;
    wh_engine_info info;
    int32_t *missing_ids; /* [missing_count]: those that the tokenizer lacks */
    int missing_count;
    wh_cache *cache;
    wh_pass *pass;
    wh_sampler **samplers; /* [threads] */

    /* Requests. One that is ending has its last event still to be read. */
    wh_link open, ending, ended;
    int open_count, paused_count;
    int64_t arrivals;

    /* Choices, oldest first. */
    wh_link running, waiting;
    int running_count;
    int64_t room_changes; /* counts the events that may have made room for a waiting choice */
    /* [max_running + 1]: for the batch, and for asking the cache whether one more choice fits. */
    wh_sequence **sequences;
    int32_t *lengths;

    wh_buffer step_memory;
    wh_event *events; /* [event_count], in step_memory; a released request's have no request */
    int event_count, events_read;
    wh_engine_stats stats; /* only the totals */
};

#define WH_EACH_CHOICE(choice, list)                                                               \
    for (wh_choice * (choice) = (wh_choice *)(list)->next; &(choice)->link != (list);              \
         (choice) = (wh_choice *)(choice)->link.next)

#endif
