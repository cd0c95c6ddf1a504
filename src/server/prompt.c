/* Tokenizes the `prompt` and `messages` fields. */
#include "server/prompt.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "server/fields.h"

void prompt_free(prompt *p) {
    free(p->ids);
    free(p->text.data);
}

/* ---- Completions ---- */

wh_status prompt_read_ids(const service *s, const json_t *array, const char *name, int32_t *ids) {
    if (!json_is_array(array)) return WH_FAIL(WH_INVALID, "'%s' must be a list of token ids", name);
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *item = json_array_get(array, i);
        json_int_t id = json_is_integer(item) ? json_integer_value(item) : -1;
        if (id < 0 || id >= s->model->vocabulary)
            return WH_FAIL(WH_INVALID,
                           "'%s' must hold token ids from 0 to %d, which item %zu is not", name,
                           s->model->vocabulary - 1, i);
        ids[i] = (int32_t)id;
    }
    return WH_OK;
}

static wh_status decode_with(wh_decoder *decoder, const service *s, prompt *p) {
    const char *text;
    size_t length;
    for (size_t i = 0; i < p->count; i++) {
        if (!wh_tokenizer_bytes(s->tokenizer, p->ids[i], &length)) continue;
        WH_TRY(wh_decoder_push(decoder, p->ids[i], &text, &length));
        WH_TRY(wh_list_append(&p->text, text, length));
    }
    wh_decoder_finish(decoder, &text, &length);
    return wh_list_append(&p->text, text, length);
}

static wh_status read_tokens(const service *s, const json_t *array, prompt *p) {
    p->count = json_array_size(array);
    p->ids = wh_calloc(p->count, sizeof *p->ids, "the prompt");
    if (!p->ids) return WH_NO_MEMORY;
    WH_TRY(prompt_read_ids(s, array, "prompt", p->ids));
    wh_decoder *decoder;
    WH_TRY(wh_decoder_create(s->tokenizer, &decoder));
    wh_status status = decode_with(decoder, s, p);
    wh_decoder_destroy(decoder);
    return status;
}

static wh_status read_text(const service *s, const json_t *string, prompt *p) {
    const char *text = json_string_value(string);
    size_t length = json_string_length(string);
    WH_TRY(wh_list_append(&p->text, text, length));
    WH_TRY(wh_tokenizer_encode(s->tokenizer, text, length, true, &p->ids, &p->count));
    if (p->count > 0) return WH_OK;

    if (s->model->start_id < 0)
        return WH_FAIL(WH_INVALID, "'prompt' is empty, and the model has no bos_token_id");
    free(p->ids);
    p->ids = wh_calloc(1, sizeof *p->ids, "the prompt");
    if (!p->ids) return WH_NO_MEMORY;
    p->ids[p->count++] = s->model->start_id;
    return WH_OK;
}

static bool is_list_of_prompts(const json_t *field) {
    const json_t *first = json_array_get(field, 0);
    return json_is_string(first) || json_is_array(first);
}

size_t prompt_count_in(const json_t *field) {
    return is_list_of_prompts(field) ? json_array_size(field) : 1;
}

wh_status prompt_read(const service *s, const json_t *field, size_t index, prompt *p) {
    const json_t *value = is_list_of_prompts(field) ? json_array_get(field, index) : field;
    if (json_is_string(value)) return read_text(s, value, p);
    if (json_array_size(value) > 0) return read_tokens(s, value, p);
    return WH_FAIL(WH_INVALID, "'prompt' must be a string, a list of at least one token id, or a "
                               "list of those");
}

/* ---- Chats ---- */

static const char *read_role(fields *f) {
    const char *role = fields_string(f, "role");
    if (!role) role = "";
    if (strcmp(role, "developer") == 0) return "system";
    if (strcmp(role, "system") != 0 && strcmp(role, "user") != 0 && strcmp(role, "assistant") != 0)
        fields_fail(f, WH_INVALID, "role", "must be system, developer, user or assistant");
    return role;
}

static wh_status append_part(json_t *part, size_t message, size_t index, wh_list *content) {
    fields f;
    fields_open(&f, part, "messages[%zu].content[%zu]", message, index);
    const char *type = fields_string(&f, "type");
    if (!type || strcmp(type, "text") != 0)
        fields_fail(&f, WH_UNSUPPORTED, "type", "must be \"text\"; the model reads nothing else");
    const json_t *text = fields_get(&f, "text");
    if (!json_is_string(text)) fields_fail(&f, WH_INVALID, "text", "must be a string");
    fields_get(&f, "cache_control"); /* hints for other servers' caches */
    fields_get(&f, "prompt_cache_breakpoint");
    WH_TRY(fields_finish(&f));
    if (index > 0) WH_TRY(wh_list_append(content, "\n", 1));
    return wh_list_append(content, json_string_value(text), json_string_length(text));
}

/* Text parts are joined in `joined`, at which the message then points. */
static wh_status read_message(json_t *value, size_t index, wh_message *m, wh_list *joined) {
    fields f;
    fields_open(&f, value, "messages[%zu]", index);
    m->role = read_role(&f);
    m->name = fields_string(&f, "name");
    fields_neutral(&f, "tool_calls", "[[]]");
    fields_get(&f, "annotations"); /* of an earlier answer that the client sends back whole */
    const json_t *content = fields_get(&f, "content");
    bool may_be_empty = strcmp(m->role, "assistant") == 0;
    if (content ? !json_is_string(content) && !json_is_array(content) : !may_be_empty)
        fields_fail(&f, WH_INVALID, "content", "must be a string or a list of text parts");
    WH_TRY(fields_finish(&f));

    for (size_t i = 0; i < json_array_size(content); i++)
        WH_TRY(append_part(json_array_get(content, i), index, i, joined));
    m->content_length = json_is_string(content) ? json_string_length(content) : joined->bytes;
    m->content = json_is_string(content) ? json_string_value(content) : joined->data;
    if (m->content_length == 0) m->content = "";
    return WH_OK;
}

static wh_status apply_template(const service *s, wh_chat chat, const json_t *variables,
                                prompt *p) {
    char *text = variables ? json_dumps(variables, JSON_COMPACT) : NULL;
    if (variables && !text) return WH_FAIL(WH_NO_MEMORY, "out of memory for the messages");
    chat.variables = text;
    wh_status status = wh_chat_encode(s->chat_template, s->tokenizer, &chat, &p->ids, &p->count);
    free(text);
    if (status == WH_OK) return WH_OK;
    return WH_FAIL(status, "'messages' cannot be made into a prompt: %s", wh_last_error());
}

wh_status prompt_read_chat(const service *s, const json_t *messages, const json_t *variables,
                           prompt *p) {
    size_t count = json_array_size(messages);
    if (count == 0) return WH_FAIL(WH_INVALID, "'messages' must be a list of at least one message");
    if (!s->chat_template)
        return WH_FAIL(WH_UNSUPPORTED, "'messages' need a chat template, and this model has none "
                                       "that the server can use; use /v1/completions, or start the "
                                       "server with --chat-template FILE");
    wh_message *list = wh_calloc(count, sizeof *list, "the messages");
    wh_list *joined = wh_calloc(count, sizeof *joined, "the messages");
    wh_status status = list && joined ? WH_OK : WH_NO_MEMORY;
    for (size_t i = 0; i < count && status == WH_OK; i++)
        status = read_message(json_array_get(messages, i), i, &list[i], &joined[i]);
    if (status == WH_OK) status = apply_template(s, (wh_chat){list, count}, variables, p);
    for (size_t i = 0; joined && i < count; i++) free(joined[i].data);
    free(joined);
    free(list);
    return status;
}
