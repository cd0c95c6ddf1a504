/* The environment variables of the Hugging Face hub. One that is empty counts as unset. */
#ifndef WH_CHECKPOINT_HUB_SETTINGS_H
#define WH_CHECKPOINT_HUB_SETTINGS_H

#include "checkpoint/files.h"

enum { WH_TOKEN_BYTES = 8192 };

wh_status wh_hub_cache_folder(char folder[PATH_MAX]);
bool wh_hub_is_offline(void);
const char *wh_hub_endpoint(void);

/* NULL for the system's certificates. */
const char *wh_hub_certificates(void);

/* How long a connection may be silent. */
wh_status wh_hub_timeout(long *seconds);

typedef struct wh_token {
    char text[WH_TOKEN_BYTES]; /* visible ASCII, or "" without a token */
    char source[PATH_MAX];     /* its variable or its file, for messages */
} wh_token;

wh_status wh_hub_token(wh_token *token);

#endif
