/* One HTTP request to the hub: how it starts, and whether a failed one is made again. */
#ifndef WH_CHECKPOINT_HUB_REQUEST_H
#define WH_CHECKPOINT_HUB_REQUEST_H

#include <curl/curl.h>

#include "checkpoint/hub_client.h"
#include "checkpoint/hub_settings.h"

struct wh_hub_client {
    CURL *curl;
    char endpoint[PATH_MAX]; /* without a closing slash */
    const char *host;        /* the endpoint for messages: its end, after any password */
    wh_token token;
    long timeout;
    bool token_refused; /* so it is no longer sent */
    bool served;        /* a file has been described, with the token as it is now sent */
    bool reached;       /* some request has had a response */
};

/* Sets up a GET of a file, or of a URL at the endpoint. The last connection is kept. */
wh_status wh_hub_request_file(wh_hub_client *client, wh_hub_address address);
void wh_hub_request_url(wh_hub_client *client, const char *url);

/* A header of the latest response, or "". Valid until the next call. */
const char *wh_hub_header(CURL *curl, const char *name);

/* The status of the latest response, or 0. */
long wh_hub_status(CURL *curl);

/* -1 unless text is a count in decimal. */
int64_t wh_hub_read_count(const char *text);

/* Whether a status, such as 503, says that the same request may succeed later. */
bool wh_hub_is_temporary(long code);

/* The retries of one request. Start from zeros. */
typedef struct wh_retries {
    bool hurried; /* the caller can do without an answer, so wait a second at most */
    int count;
    double waited;
} wh_retries;

/* Call it after each try. If the request failed and should be made again, waits and returns true.
 */
bool wh_hub_should_retry(wh_hub_client *client, wh_retries *retries, CURLcode result);

/* Fails with the cause of the latest response, whose status is 400 or more. */
wh_status wh_hub_explain_refusal(const wh_hub_client *client, wh_hub_address address);

#endif
