/* Who may use the server. */
#ifndef WH_SERVER_ACCESS_H
#define WH_SERVER_ACCESS_H

#include <openssl/sha.h>

#include "server/framing.h"
#include "server/problem.h"

/* A zeroed struct has no key. */
typedef struct access_rule {
    bool has_key;
    unsigned char key_digest[SHA256_DIGEST_LENGTH];
} access_rule;

/* Takes the key in `text`, without the white space around it. `source` names it in a message. */
wh_status access_set_key(access_rule *rule, const char *text, const char *source);

/* With a key, a request must bear it. Without one, it must not come from a web page. The cause of a
 * refusal is in wh_last_error(). */
problem access_check(const access_rule *rule, const http_request *request);

#endif
