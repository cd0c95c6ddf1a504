/* Compiles a chat template's source. */
#include "jinja/chat_template.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/memory.h"
#include "checkpoint/files.h"
#include "checkpoint/json_file.h"
#include "jinja/syntax.h"
#include "tokenizer/tokenizer.h"

enum { MAX_SOURCE_BYTES = 256 << 10 };

typedef struct parsing {
    wh_span source;
    wh_chat_template *made;
} parsing;

static void parse(wh_job *job, void *context) {
    parsing *p = context;
    p->made->statements = wh_template_parse(job, p->source);
}

/* Such JSON may be valid Jinja too, which would print its quotes and escapes. */
static bool is_template_in_json(wh_span text) {
    size_t start = wh_byte_order_mark_length(text.data, text.length), end = text.length, used;
    while (start < end && isspace((uint8_t)text.data[start])) start++;
    while (start < end && isspace((uint8_t)text.data[end - 1])) end--;
    json_t *value = wh_json_read_front(text.data + start, end - start, &used);
    bool found = value && used == end - start &&
                 (json_object_get(value, "chat_template") || memmem(text.data, end, "{%", 2));
    json_decref(value);
    return found;
}

wh_status wh_chat_template_compile(wh_span source, json_t *constants,
                                   wh_chat_template **chat_template) {
    if (source.length > MAX_SOURCE_BYTES)
        return WH_FAIL(WH_UNSUPPORTED, "the chat template has %zu bytes; the limit is %d",
                       source.length, MAX_SOURCE_BYTES);
    if (is_template_in_json(source))
        return WH_FAIL(WH_CORRUPT, "the chat template is JSON, not Jinja; a JSON file needs a "
                                   "chat_template key, and a name that ends in .json");
    wh_chat_template *made = wh_calloc(1, sizeof *made, "a chat template");
    if (!made) return WH_NO_MEMORY;
    made->constants = json_incref(constants);
    wh_status status = wh_job_run(&made->parse, source.length, parse, &(parsing){source, made});
    if (status == WH_OK) *chat_template = made;
    else wh_chat_template_destroy(made);
    return status;
}

wh_status wh_chat_parse_object(const char *text, const char *what, json_t **object) {
    *object = NULL;
    if (!text) return WH_OK;
    json_error_t error;
    json_t *value = wh_json_parse(text, strlen(text), JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
    if (!value) return WH_FAIL(WH_INVALID, "the template's %s are not JSON: %s", what, error.text);
    if (!json_is_object(value)) {
        json_decref(value);
        return WH_FAIL(WH_INVALID, "the template's %s must be a JSON object, in { and }", what);
    }
    *object = value;
    return WH_OK;
}

wh_status wh_chat_template_create(const char *source, size_t length, const char *constants,
                                  wh_chat_template **chat_template) {
    WH_REQUIRE(source);
    WH_REQUIRE(chat_template);
    json_t *object;
    WH_TRY(wh_chat_parse_object(constants, "constants", &object));
    wh_status status = wh_chat_template_compile((wh_span){source, length}, object, chat_template);
    json_decref(object);
    return status;
}

void wh_chat_template_destroy(wh_chat_template *chat_template) {
    if (!chat_template) return;
    wh_job_free(&chat_template->parse);
    json_decref(chat_template->constants);
    free(chat_template);
}

double wh_chat_template_largest_number(const wh_chat_template *chat_template) {
    return chat_template->parse.largest_number;
}

int32_t wh_chat_template_stop_id(const wh_chat_template *chat_template,
                                 const wh_tokenizer *tokenizer) {
    wh_span token = wh_field_span(json_object_get(chat_template->constants, "eos_token"));
    int32_t *ids;
    size_t count;
    if (wh_tokenizer_encode(tokenizer, token.data, token.length, false, &ids, &count) != WH_OK)
        return WH_NO_ID;
    int32_t id = count == 1 ? *ids : WH_NO_ID;
    free(ids);
    return id;
}
