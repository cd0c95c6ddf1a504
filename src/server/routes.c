/* Checks a request's path, method and right of access, and answers all but completions. */
#include "server/routes.h"

#include <event2/http.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "server/json_text.h"

typedef struct call {
    const routes *routes;
    http_connection *connection;
    wh_list *body;
    const char *operand; /* what follows the route's own part of the path */
} call;

/* Frees the body, which is NULL or not `written` if memory ran out. */
static void reply(const call *c, const char *headers, struct evbuffer *body, bool written) {
    if (written) {
        http_reply(c->connection, headers, body);
    } else {
        wh_set_error("out of memory for the reply");
        http_refuse(c->connection, PROBLEM_MEMORY, "");
    }
    if (body) evbuffer_free(body);
}

static void reply_json(const call *c, json_t *value) {
    char *text = json_dumps(value, JSON_COMPACT);
    struct evbuffer *body = evbuffer_new();
    reply(c, HTTP_JSON, body, text && body && json_text_put(body, text));
    free(text);
    json_decref(value);
}

/* ---- The routes ---- */

static void get_health(const call *c) { reply_json(c, json_pack("{ss}", "status", "ok")); }

static void get_metrics(const call *c) {
    struct evbuffer *body = evbuffer_new();
    if (body) metrics_write(c->routes->metrics, body);
    reply(c, "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n", body, body != NULL);
}

static json_t *describe_model(const routes *r) {
    return json_pack("{ss ss sI ss si}", "id", r->service->name, "object", "model", "created",
                     (json_int_t)r->started, "owned_by", "writehead", "max_model_len",
                     wh_engine_get_info(r->service->engine)->context);
}

static void get_models(const call *c) {
    reply_json(c, json_pack("{ss s[o]}", "object", "list", "data", describe_model(c->routes)));
}

static void get_model(const call *c) {
    const char *served = c->routes->service->name;
    size_t length;
    char *name = evhttp_uridecode(c->operand, false, &length);
    bool found = name && length == strlen(served) && strcmp(name, served) == 0;
    free(name);
    if (found) {
        reply_json(c, describe_model(c->routes));
        return;
    }
    wh_set_error("'model' is \"%.100s\", but this server has only \"%s\"", c->operand, served);
    http_refuse(c->connection, PROBLEM_MODEL, "");
}

static void post_completion(const call *c) {
    dispatcher_accept(c->routes->dispatcher, c->connection, false, c->body);
}

static void post_chat(const call *c) {
    dispatcher_accept(c->routes->dispatcher, c->connection, true, c->body);
}

/* ---- Finding one ---- */

typedef struct route {
    const char *path; /* one that ends in a slash takes an operand */
    void (*handle)(const call *c);
    bool post, open_to_all;
} route;

static const route *find_route(const char *path) {
    static const route table[] = {
        {"/v1/chat/completions", post_chat, .post = true},
        {"/v1/completions", post_completion, .post = true},
        {"/v1/models", get_models},
        {"/v1/models/", get_model},
        {"/metrics", get_metrics},
        {"/health", get_health, .open_to_all = true},
    };
    for (size_t i = 0; i < WH_COUNT(table); i++) {
        size_t length = strlen(table[i].path);
        bool takes_operand = table[i].path[length - 1] == '/';
        if (strncmp(path, table[i].path, length) == 0 && (takes_operand || !path[length]))
            return &table[i];
    }
    return NULL;
}

static problem check(const routes *r, const route *found, const http_request *request) {
    problem denial = found && found->open_to_all ? PROBLEM_NONE : access_check(&r->access, request);
    if (denial) return denial;
    if (!found) {
        wh_set_error("there is nothing at %.100s; this server has /v1/chat/completions, "
                     "/v1/completions, /v1/models, /health and /metrics",
                     request->path);
        return PROBLEM_PATH;
    }
    bool reads = request->method == HTTP_GET || request->method == HTTP_HEAD;
    if (found->post ? request->method != HTTP_POST : !reads) {
        wh_set_error("%s takes only %s", found->path, found->post ? "POST" : "GET, HEAD");
        return PROBLEM_METHOD;
    }
    if (!r->stopping) return PROBLEM_NONE;
    wh_set_error("the server is shutting down");
    return PROBLEM_STOPPING;
}

void routes_handle(void *context, http_connection *connection, http_request *request) {
    const route *found = find_route(request->path);
    problem refusal = check(context, found, request);
    if (refusal == PROBLEM_METHOD) {
        http_refuse(connection, refusal, found->post ? "Allow: POST\r\n" : "Allow: GET, HEAD\r\n");
    } else if (refusal) {
        http_refuse(connection, refusal, "");
    } else {
        const char *operand = request->path + strlen(found->path);
        found->handle(&(call){context, connection, &request->body, operand});
    }
}
