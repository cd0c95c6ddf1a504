/* Checks the API key, or keeps web pages away from a server that has none. */
#include <netdb.h>
#include <openssl/crypto.h>
#include <string.h>

#include "checkpoint/files.h"
#include "server/http.h"
#include "server/listener.h"

wh_status access_set_key(access_rule *rule, const char *text, const char *source) {
    size_t length;
    const char *key = wh_text_only_word(text, &length);
    if (!key)
        return WH_FAIL(WH_INVALID, "%s must hold one API key, of printable ASCII without spaces",
                       source);
    if (length == 0) return WH_FAIL(WH_INVALID, "%s is empty; it must hold the API key", source);
    SHA256((const unsigned char *)key, length, rule->key_digest);
    rule->has_key = true;
    return WH_OK;
}

/* Comparing digests hides the key's length as well as its letters. */
static bool bears_key(const access_rule *rule, const char *value) {
    if (strncasecmp(value, "Bearer ", strlen("Bearer ")) != 0) return false;
    const char *key = value + strlen("Bearer ");
    key += strspn(key, " \t");
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)key, strlen(key), digest);
    return CRYPTO_memcmp(digest, rule->key_digest, sizeof digest) == 0;
}

/* Names are never looked up: a page's own name can be made to resolve to this machine. */
static bool names_loopback(const char *host) {
    if (strcasecmp(host, "localhost") == 0) return true;
    listener_address address;
    return listener_resolve(host, 0, AI_NUMERICHOST, &address) == WH_OK &&
           listener_is_loopback(&address);
}

problem access_check(const access_rule *rule, const http_request *request) {
    if (rule->has_key) {
        if (request->authorization && bears_key(rule, request->authorization)) return PROBLEM_NONE;
        wh_set_error("the API key is missing or wrong; send it as Authorization: Bearer KEY");
        return PROBLEM_KEY;
    }
    /* A browser sends Origin with every POST, and the page's own name as Host. */
    if (!request->has_origin && (!request->host || names_loopback(request->host)))
        return PROBLEM_NONE;
    wh_set_error("this server has no API key, so it refuses what a web page could send: an Origin "
                 "header, or a Host other than localhost or a loopback address; start it with "
                 "--api-key-file to allow these");
    return PROBLEM_WEB_PAGE;
}
