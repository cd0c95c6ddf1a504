/* Checks a request's path, method and right of access, and answers all but completions. */
#include <event2/http.h>
#include <stdlib.h>

#include "base/sizes.h"
#include "server/server.h"

static void write_health(api_server *s, text_output *out) {
    (void)s;
    output_put(out, "{\"status\":\"ok\"}");
}

static void write_metrics(api_server *s, text_output *out) {
    metrics_write(out, &s->dispatcher.engine.metrics, &s->http, s->dispatcher.held);
}

static void write_model(api_server *s, text_output *out) {
    output_put(out, "{\"id\":");
    output_string(out, s->served.name, strlen(s->served.name));
    output_printf(out,
                  ",\"object\":\"model\",\"created\":%lld,\"owned_by\":\"writehead\","
                  "\"max_model_len\":%d}",
                  (long long)s->started, wh_engine_get_info(s->served.engine)->context);
}

static void write_models(api_server *s, text_output *out) {
    output_put(out, "{\"object\":\"list\",\"data\":[");
    write_model(s, out);
    output_put(out, "]}");
}

typedef struct route {
    const char *path;
    void (*write)(api_server *s, text_output *out); /* a GET's body; NULL for a completion's POST */
    const char *headers;
    bool chat, open_to_all;
    bool names_model; /* after the path */
} route;

static const route *find_route(const char *path) {
    static const route table[] = {
        {"/v1/chat/completions", .chat = true},
        {"/v1/completions"},
        {"/v1/models", write_models, HTTP_JSON},
        {"/v1/models/", write_model, HTTP_JSON, .names_model = true},
        {"/metrics", write_metrics, "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"},
        {"/health", write_health, HTTP_JSON, .open_to_all = true},
    };
    for (const route *r = table; r < table + WH_COUNT(table); r++) {
        size_t length = strlen(r->path);
        if (strncmp(path, r->path, length) == 0 && (r->names_model || !path[length])) return r;
    }
    return NULL;
}

static refusal check_model(const char *served, const char *encoded) {
    size_t length;
    char *name = evhttp_uridecode(encoded, false, &length);
    bool found = name && length == strlen(served) && strcmp(name, served) == 0;
    free(name);
    if (found) return (refusal){PROBLEM_NONE};
    wh_set_error("'model' " OTHER_MODEL_FORMAT, encoded, served);
    return (refusal){PROBLEM_MODEL, "model"};
}

static refusal check(const api_server *s, const route *r, const http_request *request) {
    problem denial = r && r->open_to_all ? PROBLEM_NONE : access_check(&s->limits.access, request);
    if (denial) return (refusal){denial};
    if (!r) {
        wh_set_error("there is nothing at %.100s; this server has /v1/chat/completions, "
                     "/v1/completions, /v1/models, /health and /metrics",
                     request->path);
        return (refusal){PROBLEM_PATH};
    }
    bool reads = request->method == HTTP_GET || request->method == HTTP_HEAD;
    if (r->write ? !reads : request->method != HTTP_POST) {
        const char *methods = r->write ? "GET, HEAD" : "POST";
        wh_set_error("%s takes only %s", r->path, methods);
        return (refusal){PROBLEM_METHOD, .allow = methods};
    }
    if (s->http.draining) {
        wh_set_error("the server is shutting down");
        return (refusal){PROBLEM_STOPPING};
    }
    if (r->names_model) return check_model(s->served.name, request->path + strlen(r->path));
    return (refusal){PROBLEM_NONE};
}

static void answer_get(api_server *s, const route *r, http_connection *connection) {
    text_output body = {evbuffer_new()};
    if (body.buffer) r->write(s, &body);
    if (body.buffer && !body.failed) {
        http_reply(connection, r->headers, body.buffer);
    } else {
        wh_set_error("out of memory for the reply");
        http_refuse(connection, (refusal){PROBLEM_MEMORY});
    }
    if (body.buffer) evbuffer_free(body.buffer);
}

void routes_handle(void *context, http_connection *connection, http_request *request) {
    api_server *s = context;
    const route *r = find_route(request->path);
    refusal error = check(s, r, request);
    if (error.kind) http_refuse(connection, error);
    else if (r->write) answer_get(s, r, connection);
    else dispatcher_accept(&s->dispatcher, connection, r->chat, &request->body);
}
