/* The fields of /v1/completions and /v1/chat/completions. */
#include "server/request.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "checkpoint/files.h"
#include "engine/answer_text.h"
#include "engine/sampler.h"
#include "server/fields.h"

enum {
    DEFAULT_COMPLETION_TOKENS = 16, /* OpenAI's; a chat goes on until the context is full */
    MAX_TOP_LOGPROBS = 20,
    MAX_SALT_BYTES = 1024,
    MAX_LOGPROBS = 1 << 22, /* in one answer, which may all be in memory at once */
};

/* ---- What changes nothing here ---- */

static void skip_idle_fields(fields *f) {
    /* clang-format off */
    static const char *const harmless[] = {
        /* Labels and accounting. */
        "user", "safety_identifier", "metadata", "store", "service_tier", "id", "request_id",
        "chat_id", "session_id", "usage",
        /* Hints about speed, caches and a server's own resources. */
        "prediction", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
        "cache_control", "cache_prompt", "id_slot", "n_keep", "num_keep", "keep_alive", "ttl",
        "priority", "num_thread", "num_gpu", "num_batch", "use_mmap", "use_mlock",
        /* For tools, and for statistics that a client can do without. */
        "parallel_tool_calls", "timings_per_token", "return_progress"};
    /* clang-format on */
    static const struct {
        const char *name, *neutral;
    } unimplemented[] = {
        {"tools", "[[]]"},
        {"functions", "[[]]"},
        {"tool_choice", "[\"none\", \"auto\"]"},
        {"function_call", "[\"none\", \"auto\"]"},
        {"response_format", "[{\"type\": \"text\"}]"},
        {"modalities", "[[\"text\"]]"},
        {"reasoning_effort", "[\"none\"]"},
        {"verbosity", "[\"medium\"]"},
        {"suffix", "[\"\"]"},
        /* Of llama.cpp, Ollama and vLLM. */
        {"typical_p", "[1]"},
        {"tfs_z", "[1]"},
        {"top_a", "[0]"},
        {"mirostat", "[0]"},
        {"dry_multiplier", "[0]"},
        {"xtc_probability", "[0]"},
        {"dynatemp_range", "[0]"},
        {"length_penalty", "[1]"},
        {"use_beam_search", "[false]"},
        {"min_tokens", "[0]"},
        {"n_probs", "[0]"},
        {"include_stop_str_in_output", "[false]"},
        {"reasoning_format", "[\"none\"]"},
        {"grammar", "[\"\"]"},
        {"format", "[\"\"]"},
        {"options", "[{}]"},
    };
    for (size_t i = 0; i < WH_COUNT(harmless); i++) fields_get(f, harmless[i]);
    for (size_t i = 0; i < WH_COUNT(unimplemented); i++)
        fields_neutral(f, unimplemented[i].name, unimplemented[i].neutral);
}

/* ---- Sampling ---- */

/* The engine reads a top_p or a repetition_penalty of 0 as 1. */
static double or_one(double value) { return value ? value : 1; }

static void read_sampling(request *r, fields *f, const wh_sampling *defaults) {
    wh_sampling *s = &r->common.sampling;
    *s = *defaults;
    s->temperature = fields_real(f, "temperature", s->temperature, 0, 2);
    s->top_p = fields_real(f, "top_p", or_one(s->top_p), 0, 1);
    s->top_k = (int)wh_max(0, fields_integer(f, "top_k", s->top_k, -1, INT32_MAX));
    if (s->top_p == 0) s->top_k = 1;
    s->min_p = fields_real(f, "min_p", s->min_p, 0, 1);
    s->presence_penalty = fields_real(f, "presence_penalty", s->presence_penalty, -2, 2);
    s->frequency_penalty = fields_real(f, "frequency_penalty", s->frequency_penalty, -2, 2);
    s->repetition_penalty =
        fields_real(f, "repetition_penalty", or_one(s->repetition_penalty), 0.01, 100);
    r->has_seed = fields_get(f, "seed") != NULL;
    s->seed = (uint64_t)fields_integer(f, "seed", 0, INT64_MIN, INT64_MAX);
}

static wh_status read_biases(request *r, const service *s, json_t *map) {
    if (!map) return WH_OK;
    int own = s->sampling.bias_count;
    r->biases = wh_calloc(own + json_object_size(map), sizeof *r->biases, "logit_bias");
    if (!r->biases) return WH_NO_MEMORY;
    for (int i = 0; i < own; i++) r->biases[i] = s->sampling.biases[i];
    bool valid = json_is_object(map);
    const char *key;
    json_t *value;
    json_object_foreach(map, key, value) {
        char *end;
        long id = strtol(key, &end, 10);
        double bias = json_number_value(value);
        valid &= end != key && !*end && id >= 0 && id < s->model->vocabulary &&
                 json_is_number(value) && fabs(bias) <= 100;
        if (valid)
            r->biases[r->common.sampling.bias_count++] = (wh_logit_bias){(int32_t)id, (float)bias};
    }
    r->common.sampling.biases = r->biases;
    if (valid) return WH_OK;
    return WH_FAIL(WH_INVALID,
                   "'logit_bias' must map token ids from 0 to %d to numbers from -100 to 100",
                   s->model->vocabulary - 1);
}

/* ---- Stopping ---- */

static void read_length(request *r, fields *f) {
    int64_t least = r->chat ? 1 : 0, most = fields_integer(f, "max_tokens", -1, least, INT32_MAX);
    most = fields_integer(f, "max_completion_tokens", most, least, INT32_MAX);
    r->has_max_tokens = most >= 0;
    r->common.max_tokens = (int)wh_max(most, 0);
    r->common.prompt_only = most == 0;
    r->common.ignore_eos = fields_flag(f, "ignore_eos");
}

static void read_stop_strings(request *r, fields *f, const service *s) {
    json_t *stop = r->stop = json_incref(fields_get(f, "stop"));
    size_t count = json_is_array(stop) ? json_array_size(stop) : stop != NULL;
    bool valid = count <= WH_MAX_STOPS;
    for (size_t i = 0; valid && i < count; i++) {
        const json_t *item = json_is_array(stop) ? json_array_get(stop, i) : stop;
        size_t length = json_string_length(item);
        r->stop_strings[i] = json_string_value(item);
        valid = length > 0 && length <= WH_MAX_STOP_BYTES && strlen(r->stop_strings[i]) == length;
    }
    r->common.stop_strings = stop ? r->stop_strings : s->stop_strings;
    r->common.stop_string_count = stop ? (int)count : s->stop_string_count;
    if (!valid)
        fields_fail(f, WH_INVALID, "stop",
                    "must be a string or a list of up to %d, each of 1 to %d bytes without NUL",
                    WH_MAX_STOPS, WH_MAX_STOP_BYTES);
}

static wh_status read_stop_ids(request *r, const service *s, const json_t *ids) {
    size_t count = json_array_size(ids);
    if (count > WH_MAX_STOPS)
        return WH_FAIL(WH_INVALID, "'stop_token_ids' may hold at most %d ids", WH_MAX_STOPS);
    if (ids) WH_TRY(prompt_read_ids(s, ids, "stop_token_ids", r->stop_ids));
    r->common.stop_ids = r->stop_ids;
    r->common.stop_id_count = (int)count;
    return WH_OK;
}

/* ---- The answer's form ---- */

static void read_chat_logprobs(request *r, fields *f) {
    r->common.logprobs = fields_flag(f, "logprobs");
    r->common.top_logprobs = (int)fields_integer(f, "top_logprobs", 0, 0, MAX_TOP_LOGPROBS);
    if (r->common.top_logprobs && !r->common.logprobs)
        fields_fail(f, WH_INVALID, "top_logprobs", "needs logprobs to be true");
    fields_neutral(f, "echo", "[false]");
}

static void read_completion_logprobs(request *r, fields *f) {
    r->echo = fields_flag(f, "echo");
    json_t *logprobs = fields_get(f, "logprobs");
    if (!logprobs || json_is_false(logprobs)) return;
    r->common.logprobs = true;
    r->common.prompt_logprobs = r->echo;
    r->common.top_logprobs = (int)fields_integer(f, "logprobs", 0, 0, MAX_TOP_LOGPROBS);
}

static void read_form(request *r, fields *f) {
    r->stream = fields_flag(f, "stream");
    r->common.keep_special_tokens = !fields_flag_or(f, "skip_special_tokens", true);
    int choices = r->common.choices = (int)fields_integer(f, "n", 1, 1, WH_MAX_CHOICES);
    int64_t best_of = fields_integer(f, "best_of", choices, 1, INT32_MAX);
    if (best_of != choices && best_of != 1)
        fields_fail(f, WH_UNSUPPORTED, "best_of", "is not supported; it may only be 1 or n");
    if (r->chat) read_chat_logprobs(r, f);
    else read_completion_logprobs(r, f);
}

static wh_status read_stream_options(request *r, json_t *options) {
    if (!options) return WH_OK;
    fields f;
    fields_open(&f, options, "stream_options");
    r->include_usage = fields_flag(&f, "include_usage");
    fields_flag(&f, "include_obfuscation");    /* asks for padding that clients throw away */
    fields_flag(&f, "continuous_usage_stats"); /* the last chunk has the same totals */
    return fields_finish(&f);
}

/* ---- The whole ---- */

static void read_salt(request *r, fields *f) {
    r->salt = json_incref(fields_get(f, "cache_salt"));
    size_t bytes = r->common.prompt.salt_bytes = json_string_length(r->salt);
    r->common.prompt.salt = json_string_value(r->salt);
    if (r->salt && (bytes == 0 || bytes > MAX_SALT_BYTES))
        fields_fail(f, WH_INVALID, "cache_salt", "must be a string of 1 to %d bytes",
                    MAX_SALT_BYTES);
}

static void read_chat_fields(request *r, fields *f, prompt_chat *chat) {
    chat->variables = fields_get(f, "chat_template_kwargs");
    if (chat->variables && !json_is_object(chat->variables))
        fields_fail(f, WH_INVALID, "chat_template_kwargs", "must be an object");
    chat->continues = fields_flag(f, "continue_final_message");
    chat->no_reply = !fields_flag_or(f, "add_generation_prompt", !chat->continues);
    if (chat->continues && !chat->no_reply)
        fields_fail(f, WH_INVALID, "add_generation_prompt",
                    "starts a new message, so it cannot go with continue_final_message");
    r->common.chat_reply = !chat->continues;
}

static wh_status read_prompts(request *r, const service *s, json_t *field,
                              const prompt_chat *chat) {
    size_t count = r->chat ? 1 : prompt_count_in(field);
    if (count * r->common.choices > WH_MAX_CHOICES)
        return WH_FAIL(WH_INVALID,
                       "'prompt' has %zu prompts and n is %d, but a request may have "
                       "at most %d choices in all",
                       count, r->common.choices, WH_MAX_CHOICES);
    r->prompts = wh_calloc(count, sizeof *r->prompts, "the prompts");
    if (!r->prompts) return WH_NO_MEMORY;
    r->prompt_count = (int)count;
    if (r->chat) return prompt_read_chat(s, chat, r->prompts);
    for (size_t i = 0; i < count; i++) WH_TRY(prompt_read(s, field, i, &r->prompts[i]));
    return WH_OK;
}

static const char *prompt_field(const request *r) { return r->chat ? "messages" : "prompt"; }

static wh_status read_fields(request *r, const service *s, json_t *body) {
    fields f;
    fields_open(&f, body, "%s", "");
    const char *model = fields_string(&f, "model");
    if (model && strcmp(model, s->name) != 0)
        return WH_FAIL(WH_NOT_FOUND, "'model' is \"%.100s\", but this server has only \"%s\"",
                       model, s->name);
    skip_idle_fields(&f);
    read_sampling(r, &f, &s->sampling);
    read_length(r, &f);
    read_stop_strings(r, &f, s);
    read_form(r, &f);
    read_salt(r, &f);
    json_t *biases = fields_get(&f, "logit_bias"), *stop_ids = fields_get(&f, "stop_token_ids");
    json_t *stream_options = fields_get(&f, "stream_options");
    json_t *prompts = fields_get(&f, prompt_field(r));
    if (!prompts) fields_fail(&f, WH_INVALID, prompt_field(r), "is missing");
    prompt_chat chat = {prompts};
    if (r->chat) read_chat_fields(r, &f, &chat);
    WH_TRY(fields_finish(&f));

    WH_TRY(read_biases(r, s, biases));
    WH_TRY(read_stop_ids(r, s, stop_ids));
    WH_TRY(read_stream_options(r, stream_options));
    return read_prompts(r, s, prompts, &chat);
}

static wh_status parse(request *r, const service *s, const char *text, size_t length) {
    size_t mark = wh_byte_order_mark_length(text, length);
    json_error_t error;
    json_t *body = json_loadb(length ? text + mark : "", length - mark,
                              JSON_ALLOW_NUL | JSON_DECODE_ANY | JSON_REJECT_DUPLICATES, &error);
    if (!body)
        return WH_FAIL(WH_INVALID, "the body is not valid JSON: %s, at line %d, column %d",
                       error.text, error.line, error.column);
    wh_status status = read_fields(r, s, body);
    json_decref(body);
    return status;
}

wh_request_desc request_describe(const request *r, const service *s, int index) {
    wh_request_desc desc = r->common;
    desc.prompt.tokens = r->prompts[index].ids;
    desc.prompt.count = (int)r->prompts[index].count;
    if (!r->has_seed) desc.sampling.seed += index;
    int room = wh_engine_get_info(s->engine)->context - desc.prompt.count;
    if (!r->chat) room = (int)wh_min(room, DEFAULT_COMPLETION_TOKENS);
    if (s->max_tokens) room = (int)wh_min(room, s->max_tokens);
    if (!r->has_max_tokens) desc.max_tokens = (int)wh_max(1, room);
    return desc;
}

static wh_status check_fit(const request *r, const service *s) {
    int context = wh_engine_get_info(s->engine)->context;
    int64_t logprobs = 0;
    for (int i = 0; i < r->prompt_count; i++) {
        wh_request_desc desc = request_describe(r, s, i);
        if ((int64_t)desc.prompt.count + desc.max_tokens > context)
            return prompt_fail_context(s, "'%s' has %d tokens and the answer may have %d",
                                       prompt_field(r), desc.prompt.count, desc.max_tokens);
        WH_TRY(wh_engine_check(s->engine, &desc));
        int64_t tokens = desc.max_tokens + (r->echo ? desc.prompt.count : 0);
        if (desc.logprobs) logprobs += tokens * desc.choices * (1 + desc.top_logprobs);
    }
    if (logprobs <= MAX_LOGPROBS) return WH_OK;
    return WH_FAIL(WH_INVALID,
                   "'logprobs' could come to %lld, but an answer may hold at most %d; lower "
                   "max_tokens, n or the number for each token",
                   (long long)logprobs, MAX_LOGPROBS);
}

static wh_status count_distinct(const request *r, prompt *p) {
    wh_history history = {0};
    wh_status status = wh_history_add(&history, &r->common.sampling, p->ids, (int)p->count, false);
    p->distinct = history.count;
    wh_history_free(&history);
    return status;
}

static wh_status read_and_check(request *r, const service *s, const char *body, size_t length) {
    WH_TRY(parse(r, s, body, length));
    for (int i = 0; i < r->prompt_count; i++) WH_TRY(count_distinct(r, &r->prompts[i]));
    uint64_t *seed = &r->common.sampling.seed;
    if (!r->has_seed && getrandom(seed, sizeof *seed, 0) < 0)
        return WH_FAIL(WH_IO, "cannot draw a seed: %s", strerror(errno));
    return check_fit(r, s);
}

problem request_read(request *r, const service *s, const char *body, size_t length) {
    switch (read_and_check(r, s, body, length)) {
    case WH_OK: return PROBLEM_NONE;
    case WH_INVALID: return PROBLEM_INVALID;
    case WH_UNSUPPORTED: return PROBLEM_UNSUPPORTED;
    case WH_FULL: return PROBLEM_CONTEXT;
    case WH_NOT_FOUND: return PROBLEM_MODEL;
    case WH_NO_MEMORY: return PROBLEM_MEMORY;
    default: return PROBLEM_INTERNAL;
    }
}

wh_status request_submit(const request *r, const service *s, void *const *users,
                         wh_request **requests) {
    wh_request_desc descs[WH_MAX_CHOICES];
    for (int i = 0; i < r->prompt_count; i++) {
        descs[i] = request_describe(r, s, i);
        descs[i].user = users[i];
    }
    WH_TRY(wh_engine_submit_together(s->engine, descs, r->prompt_count, requests));
    return WH_OK;
}

bool request_hides_token(const request *r, const service *s, int32_t id) {
    return !r->common.keep_special_tokens && wh_is_control_token(s->tokenizer, id);
}

void request_free(request *r) {
    for (int i = 0; i < r->prompt_count; i++) prompt_free(&r->prompts[i]);
    free(r->prompts);
    json_decref(r->stop);
    json_decref(r->salt);
    free(r->biases);
}
