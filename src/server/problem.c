/* The table of errors, and their JSON. */
#include "server/problem.h"

#include <string.h>

#include "server/json_text.h"

const problem_info *problem_get_info(problem kind) {
    static const problem_info table[PROBLEM_COUNT] = {
        [PROBLEM_NONE] = {200, "OK", "ok"},
        [PROBLEM_INVALID] = {400, "Bad Request", "invalid_request"},
        [PROBLEM_UNSUPPORTED] = {400, "Bad Request", "unsupported_parameter"},
        [PROBLEM_CONTEXT] = {400, "Bad Request", "context_length_exceeded"},
        [PROBLEM_KEY] = {401, "Unauthorized", "invalid_api_key"},
        [PROBLEM_WEB_PAGE] = {403, "Forbidden", "origin_not_allowed"},
        [PROBLEM_MODEL] = {404, "Not Found", "model_not_found"},
        [PROBLEM_PATH] = {404, "Not Found", "unknown_url"},
        [PROBLEM_METHOD] = {405, "Method Not Allowed", "method_not_allowed"},
        [PROBLEM_BODY_SIZE] = {413, "Content Too Large", "request_too_large"},
        [PROBLEM_QUEUE] = {429, "Too Many Requests", "queue_full"},
        [PROBLEM_INTERNAL] = {500, "Internal Server Error", "internal_error"},
        [PROBLEM_CONNECTIONS] = {503, "Service Unavailable", "too_many_connections"},
        [PROBLEM_MEMORY] = {503, "Service Unavailable", "out_of_memory"},
        [PROBLEM_STOPPING] = {503, "Service Unavailable", "shutting_down"},
    };
    return &table[kind];
}

static bool put_param(struct evbuffer *buffer, const char *message) {
    const char *end = message[0] == '\'' ? strchr(message + 1, '\'') : NULL;
    if (!end) return json_text_put(buffer, "null");
    return json_text_string(buffer, (wh_span){message + 1, end - message - 1});
}

void problem_write(struct evbuffer *buffer, problem kind, const char *message) {
    const problem_info *info = problem_get_info(kind);
    const char *type = info->status >= 500     ? "server_error"
                       : kind == PROBLEM_QUEUE ? "rate_limit_error"
                                               : "invalid_request_error";
    /* Without memory for the body, the status still tells. */
    if (json_text_put(buffer, "{\"error\":{\"message\":") &&
        json_text_string(buffer, (wh_span){message, strlen(message)}) &&
        evbuffer_add_printf(buffer, ",\"type\":\"%s\",\"param\":", type) >= 0 &&
        put_param(buffer, message))
        evbuffer_add_printf(buffer, ",\"code\":\"%s\"}}", info->code);
}
