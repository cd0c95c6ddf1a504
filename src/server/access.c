/* Checks the API key, or keeps web pages away from a server that has none. */
#include "server/access.h"

#include <ctype.h>
#include <netdb.h>
#include <openssl/crypto.h>
#include <string.h>

#include "checkpoint/files.h"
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

/* Takes a word, in either case, and the blanks after it from the start of the text. */
static bool take_word(wh_span *text, const char *word) {
    size_t end = strlen(word);
    if (text->length < end || strncasecmp(text->data, word, end) != 0) return false;
    while (end < text->length && isblank((uint8_t)text->data[end])) end++;
    *text = wh_span_slice(*text, end, text->length);
    return true;
}

/* Comparing digests hides the key's length as well as its letters. */
static bool bears_key(const access_rule *rule, wh_span value) {
    if (!take_word(&value, "Bearer ")) return false;
    while (value.length && isspace((uint8_t)value.data[value.length - 1])) value.length--;
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)value.data, value.length, digest);
    return CRYPTO_memcmp(digest, rule->key_digest, sizeof digest) == 0;
}

bool access_sees_key(const access_rule *rule, wh_span text) {
    for (const char *end; (end = memchr(text.data, '\n', text.length));) {
        wh_span line = {text.data, end - text.data};
        text = wh_span_slice(text, line.length + 1, text.length);
        if (take_word(&line, "Authorization:") && bears_key(rule, line)) return true;
    }
    return false;
}

problem access_refuse_key(void) {
    wh_set_error("the API key is missing or wrong; send it as Authorization: Bearer KEY");
    return PROBLEM_KEY;
}

/* Names are never looked up: a page's own name can be made to resolve to this machine. */
static bool names_loopback(const char *host) {
    if (strcasecmp(host, "localhost") == 0) return true;
    listener_address address;
    return listener_resolve(host, 0, AI_NUMERICHOST, &address) == WH_OK &&
           listener_is_loopback(&address);
}

problem access_check(const access_rule *rule, struct evhttp_request *request) {
    const struct evkeyvalq *headers = evhttp_request_get_input_headers(request);
    if (rule->has_key) {
        const char *value = evhttp_find_header(headers, "Authorization");
        return value && bears_key(rule, (wh_span){value, strlen(value)}) ? PROBLEM_NONE
                                                                         : access_refuse_key();
    }
    /* A browser sends Origin with every POST, and the page's own name as Host. */
    const char *host = evhttp_request_get_host(request);
    if (!evhttp_find_header(headers, "Origin") && (!host || names_loopback(host)))
        return PROBLEM_NONE;
    wh_set_error("this server has no API key, so it refuses what a web page could send: an Origin "
                 "header, or a Host other than localhost or a loopback address; start it with "
                 "--api-key-file to allow these");
    return PROBLEM_WEB_PAGE;
}
