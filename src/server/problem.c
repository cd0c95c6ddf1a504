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
        [PROBLEM_STOPPING] = {503, "Service Unavailable", "shutting_down"},
    };
    return &table[kind];
}

static json_t *param_of(const char *message) {
    const char *end = message[0] == '\'' ? strchr(message + 1, '\'') : NULL;
    return end ? json_text_lossy(message + 1, end - message - 1) : json_null();
}

void problem_write(struct evbuffer *buffer, problem kind, const char *message) {
    const problem_info *info = problem_get_info(kind);
    const char *type = info->status >= 500     ? "server_error"
                       : kind == PROBLEM_QUEUE ? "rate_limit_error"
                                               : "invalid_request_error";
    /* Without memory for the body, the status still tells. */
    (void)json_text_append(buffer, json_pack("{s{so ss so ss}}", "error", "message",
                                             json_text_lossy(message, strlen(message)), "type",
                                             type, "param", param_of(message), "code", info->code));
}
