/* Tokenizes the `prompt` and `messages` fields. */
#include "server/prompt.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "jinja/chat_template.h"
#include "server/fields.h"

void prompt_free(prompt *p) {
    free(p->ids);
    free(p->text.data);
}

wh_status prompt_fail_context(const service *s, const char *format, ...) {
    char cause[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    return WH_FAIL(WH_FULL,
                   "%s, but this model's maximum context length is %d tokens; shorten the prompt "
                   "or lower max_tokens",
                   cause, wh_engine_get_info(s->engine)->context);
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

/* The key that holds the text of a part of this type, or NULL. */
static const char *text_key(const char *type) {
    static const char *const types[][2] = {
        {"text", "text"}, {"input_text", "text"}, {"output_text", "text"}, {"refusal", "refusal"}};
    for (size_t i = 0; type && i < WH_COUNT(types); i++)
        if (strcmp(type, types[i][0]) == 0) return types[i][1];
    return NULL;
}

/* A part's other keys, such as cache_control, only describe its text. */
static wh_status read_part(json_t *part, size_t message, size_t index, const json_t **text) {
    fields f;
    fields_open(&f, part, "messages[%zu].content[%zu]", message, index);
    const char *key = text_key(fields_string(&f, "type"));
    if (!key)
        return fields_fail(&f, WH_UNSUPPORTED, "type",
                           "must be \"text\"; the model reads nothing else");
    *text = fields_get(&f, key);
    return json_is_string(*text) ? WH_OK : fields_fail(&f, WH_INVALID, key, "must be a string");
}

static wh_status append_part(json_t *part, size_t message, size_t index, wh_list *content) {
    const json_t *text = part;
    if (!json_is_string(part)) WH_TRY(read_part(part, message, index, &text));
    if (index > 0) WH_TRY(wh_list_append(content, "\n", 1));
    return wh_list_append(content, json_string_value(text), json_string_length(text));
}

/* As transformers does, gives a message's reasoning under the names that templates read. */
static wh_status alias_reasoning(json_t *keys) {
    json_t *reasoning = json_object_get(keys, "reasoning_content");
    json_t *thinking = json_object_get(keys, "thinking");
    if (!reasoning) reasoning = thinking ? thinking : json_object_get(keys, "reasoning");
    if (!reasoning) return WH_OK;
    if (json_object_set(keys, "reasoning_content", reasoning) != 0 ||
        (!thinking && json_object_set(keys, "thinking", reasoning) != 0))
        return WH_FAIL(WH_NO_MEMORY, "out of memory for the messages");
    return WH_OK;
}

/* Text parts are joined in `joined`, at which the message then points. Keys that ask for what is
 * not implemented are refused. Any other can act only through the template, which gets it in *keys.
 */
static wh_status read_message(json_t *value, size_t index, wh_message *m, wh_list *joined,
                              json_t **keys) {
    static const char *const unimplemented[][2] = {
        {"tool_calls", "[[]]"}, {"function_call", "[{}]"}, {"audio", "[{}]"},
        {"images", "[[]]"},     {"videos", "[[]]"},        {"files", "[[]]"},
        {"prefix", "[false]"},  {"partial", "[false]"}, /* others' continue_final_message */
    };
    fields f;
    fields_open(&f, value, "messages[%zu]", index);
    m->role = read_role(&f);
    m->name = fields_string(&f, "name");
    for (size_t i = 0; i < WH_COUNT(unimplemented); i++)
        fields_neutral(&f, unimplemented[i][0], unimplemented[i][1]);
    const json_t *content = fields_get(&f, "content");
    bool may_be_empty = strcmp(m->role, "assistant") == 0;
    if (content ? !json_is_string(content) && !json_is_array(content) : !may_be_empty)
        fields_fail(&f, WH_INVALID, "content", "must be a string or a list of text parts");
    WH_TRY(fields_take_rest(&f, keys));
    WH_TRY(alias_reasoning(*keys));

    for (size_t i = 0; i < json_array_size(content); i++)
        WH_TRY(append_part(json_array_get(content, i), index, i, joined));
    m->content_length = json_is_string(content) ? json_string_length(content) : joined->bytes;
    m->content = json_is_string(content) ? json_string_value(content) : joined->data;
    if (m->content_length == 0) m->content = "";
    return WH_OK;
}

static wh_status apply_template(const service *s, const prompt_chat *chat, wh_full_chat full,
                                prompt *p) {
    size_t bytes = 0;
    for (size_t i = 0; i < full.chat.count; i++) bytes += full.chat.messages[i].content_length;
    if (bytes > WH_MAX_CONVERSATION_BYTES)
        return prompt_fail_context(s, "'messages' are over the limit of %d MiB",
                                   WH_MAX_CONVERSATION_BYTES >> 20);
    char *text = chat->variables ? json_dumps(chat->variables, JSON_COMPACT) : NULL;
    if (chat->variables && !text) return WH_FAIL(WH_NO_MEMORY, "out of memory for the messages");
    json_object_clear(chat->variables); /* the template parses the text into a second tree */
    full.chat.variables = text;
    wh_status status =
        wh_chat_encode_full(s->chat_template, s->tokenizer, &full, &p->ids, &p->count);
    free(text);
    if (status == WH_OK) return WH_OK;
    return WH_FAIL(status, "'messages' cannot be made into a prompt: %s", wh_last_error());
}

static wh_status check_chat(const service *s, const prompt_chat *chat) {
    size_t count = json_array_size(chat->messages);
    if (count == 0) return WH_FAIL(WH_INVALID, "'messages' must be a list of at least one message");
    if (count > WH_MAX_MESSAGES)
        return prompt_fail_context(s, "'messages' are %zu, over the limit of %d", count,
                                   WH_MAX_MESSAGES);
    if (!s->chat_template)
        return WH_FAIL(WH_UNSUPPORTED, "'messages' need a chat template, and this model has none "
                                       "that the server can use; use /v1/completions, or start the "
                                       "server with --chat-template FILE");
    return WH_OK;
}

wh_status prompt_read_chat(const service *s, const prompt_chat *chat, prompt *p) {
    WH_TRY(check_chat(s, chat));
    size_t count = json_array_size(chat->messages);
    wh_message *list = wh_calloc(count, sizeof *list, "the messages");
    wh_list *joined = wh_calloc(count, sizeof *joined, "the messages");
    json_t **keys = wh_calloc(count, sizeof(json_t *), "the messages");
    wh_status status = list && joined && keys ? WH_OK : WH_NO_MEMORY;
    for (size_t i = 0; i < count && status == WH_OK; i++)
        status = read_message(json_array_get(chat->messages, i), i, &list[i], &joined[i], &keys[i]);
    wh_full_chat full = {
        {list, count, .no_reply = chat->no_reply, .continue_final_message = chat->continues}, keys};
    if (status == WH_OK) status = apply_template(s, chat, full, p);
    for (size_t i = 0; joined && keys && i < count; i++) {
        free(joined[i].data);
        json_decref(keys[i]);
    }
    free(keys);
    free(joined);
    free(list);
    return status;
}
