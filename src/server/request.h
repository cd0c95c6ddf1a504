/* A request for completions, read from its JSON body. */
#ifndef WH_SERVER_REQUEST_H
#define WH_SERVER_REQUEST_H

#include "server/problem.h"
#include "server/prompt.h"

/* A zeroed request may be freed, as may one whose reading failed. It must not be moved. */
typedef struct request {
    bool chat; /* set by the caller */
    bool stream, include_usage, echo;
    prompt *prompts; /* [prompt_count] */
    int prompt_count;

    /* The rest is for request_describe. */
    wh_request_desc common;
    bool has_seed, has_max_tokens;
    json_t *stop, *salt; /* own the strings that `common` points at */
    const char *stop_strings[WH_MAX_STOPS];
    int32_t stop_ids[WH_MAX_STOPS];
    wh_logit_bias *biases;
} request;

/* Parses, tokenizes and checks that the engine can answer. A problem's message is in
 * wh_last_error(). Any thread may call this. */
problem request_read(request *r, const service *s, const char *body, size_t length);

/* What the engine is asked for one of the prompts. */
wh_request_desc request_describe(const request *r, const service *s, int index);

/* Submits every prompt to the engine, or none. The events of requests[i] carry users[i]. */
wh_status request_submit(const request *r, const service *s, void *const *users,
                         wh_request **requests);

/* Whether a token of the answer is left out of its text. */
bool request_hides_token(const request *r, const service *s, int32_t id);

void request_free(request *r);

#endif
