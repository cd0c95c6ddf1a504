/* Finding builtins and binding their arguments; the global functions and the methods of dicts. */
#include "jinja/builtins.h"

#include <string.h>
#include <time.h>

#include "jinja/operators.h"
#include "jinja/print.h"
#include "tokenizer/text.h"

enum {
    MAX_RANGE = 100000, /* as in Jinja's sandbox */
    MAX_DATE_BYTES = 1024,
};

const wh_builtin *wh_builtin_find(const wh_builtin *table, wh_value name) {
    while (table->name && !wh_string_is(name, table->name)) table++;
    return table->name ? table : NULL;
}

static _Noreturn void refuse(wh_job *job, const char *what, wh_value name) {
    wh_job_fail(job, WH_UNSUPPORTED, "the %s %s is not supported", what,
                wh_string_text(job, wh_value_to_string(job, name)).data);
}

const wh_builtin *wh_filter_find(wh_job *job, wh_value name) {
    const wh_builtin *filter = wh_builtin_find(wh_string_filters, name);
    if (!filter) filter = wh_builtin_find(wh_filters, name);
    if (!filter) refuse(job, "filter", name);
    return filter;
}

const wh_builtin *wh_test_find(wh_job *job, wh_value name) {
    const wh_builtin *test = wh_builtin_find(wh_tests, name);
    if (!test) refuse(job, "test", name);
    return test;
}

static void bind(wh_call *call) {
    const char *const *parameters = call->builtin->parameters;
    size_t count = 0;
    while (parameters[count]) count++;
    if (call->listed.length > count)
        wh_job_fail(call->job, WH_UNSUPPORTED, "%s with %zu arguments is not supported",
                    call->builtin->name, call->listed.length);
    for (size_t i = 0; i < call->listed.length; i++) call->given[i] = call->listed.items[i];
    for (size_t i = 0; i < call->named.length; i += 2) {
        size_t at = call->listed.length;
        while (at < count && !wh_string_is(call->named.items[i], parameters[at])) at++;
        if (at == count)
            wh_job_fail(call->job, WH_UNSUPPORTED, "%s with the argument %s is not supported",
                        call->builtin->name, wh_string_text(call->job, call->named.items[i]).data);
        call->given[at] = call->named.items[i + 1];
    }
}

wh_value wh_builtin_run(const wh_builtin *builtin, wh_call call) {
    call.builtin = builtin;
    if (!builtin->parameters[0] || *builtin->parameters[0] != '*') bind(&call);
    wh_job_enter(call.job);
    wh_value result = builtin->run(&call);
    wh_job_leave(call.job);
    return result;
}

wh_value wh_call_required(const wh_call *call, int parameter, unsigned kinds) {
    return wh_value_expect(call->job, call->given[parameter], kinds, call->builtin->name);
}

wh_value wh_call_optional(const wh_call *call, int parameter, unsigned kinds, wh_value otherwise) {
    wh_kind kind = call->given[parameter].kind;
    return kind == ABSENT || kind == NONE ? otherwise : wh_call_required(call, parameter, kinds);
}

wh_value wh_function_value(wh_job *job, wh_function function) {
    wh_function *kept = wh_job_allocate(job, 1, sizeof *kept);
    *kept = function;
    return (wh_value){FUNCTION, .function = kept};
}

/* ABSENT if Python's getattr would fail. */
static wh_value own_attribute(wh_job *job, wh_value owner, wh_value key) {
    if (owner.kind == NAMESPACE) return wh_dict_get(job, *owner.dict, key);
    const wh_builtin *method = NULL;
    if (owner.kind & (STRING | DICT))
        method = wh_builtin_find(owner.kind == DICT ? wh_dict_methods : wh_string_methods, key);
    return method ? wh_function_value(job, (wh_function){method, owner}) : (wh_value){ABSENT};
}

wh_value wh_get_item(wh_job *job, wh_value owner, wh_value key) {
    wh_value found = wh_index(job, wh_value_expect(job, owner, ~UNDEFINED, "indexing"), key);
    if (found.kind == ABSENT) found = own_attribute(job, owner, key);
    return found.kind == ABSENT ? (wh_value){UNDEFINED} : found;
}

wh_value wh_get_attribute(wh_job *job, wh_value owner, wh_value key) {
    wh_value found = own_attribute(job, owner, key);
    return found.kind == ABSENT ? wh_get_item(job, owner, key) : found;
}

static wh_value dict_get(const wh_call *c) {
    wh_value found = wh_dict_get(c->job, c->self, wh_call_required(c, 0, ~(LIST | DICT)));
    if (found.kind == ABSENT) found = c->given[1];
    return found.kind == ABSENT ? (wh_value){NONE} : found;
}

enum { KEYS, VALUES, ITEMS };

static wh_value dict_view(const wh_call *c) {
    wh_value view = {VIEW};
    for (size_t i = 0; i < c->self.length; i += 2) {
        wh_value pair = {TUPLE, 2, .items = c->self.items + i};
        unsigned part = c->builtin->variant;
        wh_list_push(c->job, &view, part == ITEMS ? pair : pair.items[part]);
    }
    return view;
}

const wh_builtin wh_dict_methods[] = {
    {"get", dict_get, {"key", "default"}},
    {"keys", dict_view, .variant = KEYS},
    {"values", dict_view, .variant = VALUES},
    {"items", dict_view, .variant = ITEMS},
    {0},
};

static wh_value range(const wh_call *c) {
    bool has_start = c->given[1].kind != ABSENT;
    int64_t at = has_start ? wh_call_required(c, 0, WHOLE).integer : 0;
    int64_t stop = wh_call_required(c, has_start, WHOLE).integer;
    int64_t step = c->given[2].kind == ABSENT ? 1 : wh_call_required(c, 2, WHOLE).integer;
    if (!step) wh_job_fail(c->job, WH_INVALID, "the step of a range is zero");
    wh_value view = {VIEW};
    while (step > 0 ? at < stop : at > stop) {
        if (view.length == MAX_RANGE)
            wh_job_fail(c->job, WH_UNSUPPORTED, "a range is over the limit of %d", MAX_RANGE);
        wh_list_push(c->job, &view, wh_integer(at));
        if (__builtin_add_overflow(at, step, &at)) break;
    }
    return view;
}

static wh_value dict_or_namespace(const wh_call *c) {
    wh_value *dict = wh_job_allocate(c->job, 1, sizeof *dict);
    dict->kind = DICT;
    if (c->listed.length > 1 || (c->listed.length && c->listed.items->kind != DICT))
        wh_job_fail(c->job, WH_UNSUPPORTED, "%s is supported only with a dict and keywords",
                    c->builtin->name);
    if (c->listed.length) wh_value_append(c->job, dict, *c->listed.items);
    for (size_t i = 0; i < c->named.length; i += 2)
        wh_dict_set(c->job, dict, c->named.items[i], c->named.items[i + 1]);
    return c->builtin->variant == DICT ? *dict : (wh_value){NAMESPACE, .dict = dict};
}

static wh_value raise_exception(const wh_call *c) {
    wh_value message = wh_value_to_string(c->job, c->given[0]);
    c->job->line = 0;
    wh_job_fail(c->job, WH_INVALID, "the chat template refuses this conversation: %s",
                wh_string_text(c->job, message).data);
}

static wh_value strftime_now(const wh_call *c) {
    wh_value format = wh_call_required(c, 0, STRING);
    const char *text = wh_string_text(c->job, format).data;
    /* Python gives these its own meaning. */
    if (strstr(text, "%f") || strcasestr(text, "%z"))
        wh_job_fail(c->job, WH_UNSUPPORTED, "strftime_now with %%f, %%z or %%Z is not supported");
    time_t seconds = c->job->time;
    struct tm local;
    char date[MAX_DATE_BYTES];
    wh_job_charge(c->job, sizeof date);
    size_t length = localtime_r(&seconds, &local) ? strftime(date, sizeof date, text, &local) : 0;
    if (!length && *text) wh_job_fail(c->job, WH_INVALID, "strftime_now cannot write this date");
    wh_letter mark = 0;
    for (size_t i = 0; i < format.length; i++) mark |= format.letters[i] & MARKS;
    wh_span written = {date, length};
    return wh_string(c->job, wh_span_slice(written, 0, wh_utf8_valid_length(written)), mark);
}

const wh_builtin wh_functions[] = {
    {"range", range, {"start", "stop", "step"}},
    {"dict", dict_or_namespace, {"*"}, DICT},
    {"namespace", dict_or_namespace, {"*"}, NAMESPACE},
    {"raise_exception", raise_exception, {"message"}},
    {"strftime_now", strftime_now, {"format"}},
    {0},
};
