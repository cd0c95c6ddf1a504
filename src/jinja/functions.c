/* Attributes, the methods of dicts, and the global functions. */
#include <time.h>

#include "jinja/builtins.h"

enum {
    MAX_RANGE = 100000, /* as in Jinja's sandbox */
    MAX_DATE_BYTES = 1024,
};

wh_value wh_function_value(wh_vm *vm, wh_function function) {
    wh_function *kept = wh_vm_allocate(vm, 1, sizeof *kept);
    *kept = function;
    return (wh_value){FUNCTION, .function = kept};
}

static wh_value dict_get(const wh_arguments *c) {
    wh_value found = wh_dict_get(c->vm, c->self, wh_required(c, 0, ~(LIST | DICT)));
    if (found.kind == ABSENT) found = c->params[1];
    return found.kind == ABSENT ? (wh_value){NONE} : found;
}

enum { KEYS, VALUES, ITEMS };

static wh_value dict_view(const wh_arguments *c) {
    wh_value view = {VIEW};
    for (size_t i = 0; i < c->self.length; i += 2) {
        wh_value pair = {TUPLE, 2, .items = c->self.items + i};
        unsigned part = c->builtin->variant;
        wh_value_push(c->vm, &view, part == ITEMS ? pair : pair.items[part]);
    }
    return view;
}

static const wh_builtin dict_methods[] = {
    {"get", dict_get, {"key", "default"}},
    {"keys", dict_view, .variant = KEYS},
    {"values", dict_view, .variant = VALUES},
    {"items", dict_view, .variant = ITEMS},
    {0},
};

/* ABSENT if Python's getattr would fail. */
static wh_value own_attribute(wh_vm *vm, wh_value owner, wh_value key) {
    if (owner.kind == NAMESPACE) return wh_dict_get(vm, *owner.dict, key);
    const wh_builtin *method = NULL;
    if (owner.kind & (STRING | DICT))
        method = wh_builtin_find(owner.kind == DICT ? dict_methods : wh_string_methods, key);
    return method ? wh_function_value(vm, (wh_function){method, owner}) : (wh_value){ABSENT};
}

wh_value wh_get_item(wh_vm *vm, wh_value owner, wh_value key) {
    wh_value found = wh_index(vm, wh_value_expect(vm, owner, ~UNDEFINED, "indexing"), key);
    if (found.kind == ABSENT) found = own_attribute(vm, owner, key);
    return found.kind == ABSENT ? (wh_value){UNDEFINED} : found;
}

wh_value wh_get_attribute(wh_vm *vm, wh_value owner, wh_value key) {
    wh_value found = own_attribute(vm, owner, key);
    return found.kind == ABSENT ? wh_get_item(vm, owner, key) : found;
}

static wh_value range(const wh_arguments *c) {
    bool has_start = c->params[1].kind != ABSENT;
    int64_t at = has_start ? wh_required(c, 0, INTEGRAL).integer : 0;
    int64_t stop = wh_required(c, has_start, INTEGRAL).integer;
    int64_t step = c->params[2].kind == ABSENT ? 1 : wh_required(c, 2, INTEGRAL).integer;
    if (!step) wh_vm_fail(c->vm, WH_INVALID, "the step of a range is zero");
    wh_value view = {VIEW};
    while (step > 0 ? at < stop : at > stop) {
        if (view.length == MAX_RANGE)
            wh_vm_fail(c->vm, WH_UNSUPPORTED, "a range is over the limit of %d", MAX_RANGE);
        wh_value_push(c->vm, &view, wh_integer(at));
        if (__builtin_add_overflow(at, step, &at)) break;
    }
    return view;
}

static wh_value dict_or_namespace(const wh_arguments *c) {
    wh_value *dict = wh_vm_allocate(c->vm, 1, sizeof *dict);
    dict->kind = DICT;
    if (c->args.length > 1 || (c->args.length && c->args.items->kind != DICT))
        wh_vm_fail(c->vm, WH_UNSUPPORTED, "%s is supported only with a dict and keywords",
                   c->builtin->name);
    if (c->args.length) wh_value_append(c->vm, dict, *c->args.items);
    for (size_t i = 0; i < c->kwargs.length; i += 2)
        wh_dict_set(c->vm, dict, c->kwargs.items[i], c->kwargs.items[i + 1]);
    return c->builtin->variant == DICT ? *dict : (wh_value){NAMESPACE, .dict = dict};
}

static wh_value raise_exception(const wh_arguments *c) {
    wh_value message = wh_value_to_string(c->vm, c->params[0]);
    c->vm->line = 0;
    wh_vm_fail(c->vm, WH_INVALID, "the chat template refuses this conversation: %s",
               wh_string_text(c->vm, message).data);
}

static wh_value strftime_now(const wh_arguments *c) {
    wh_value format = wh_required(c, 0, STRING);
    const char *text = wh_string_text(c->vm, format).data;
    /* Python gives these its own meaning. */
    if (strstr(text, "%f") || strcasestr(text, "%z"))
        wh_vm_fail(c->vm, WH_UNSUPPORTED, "strftime_now with %%f, %%z or %%Z is not supported");
    time_t seconds = c->vm->time;
    struct tm local;
    char date[MAX_DATE_BYTES];
    wh_vm_count_steps(c->vm, sizeof date);
    size_t length = localtime_r(&seconds, &local) ? strftime(date, sizeof date, text, &local) : 0;
    if (!length && *text) wh_vm_fail(c->vm, WH_INVALID, "strftime_now cannot write this date");
    wh_char mark = 0;
    for (size_t i = 0; i < format.length; i++) mark |= format.chars[i] & MARKS;
    wh_span written = {date, length};
    return wh_string(c->vm, wh_span_slice(written, 0, wh_utf8_valid_length(written)), mark);
}

const wh_builtin wh_functions[] = {
    {"range", range, {"start", "stop", "step"}},
    {"dict", dict_or_namespace, {"*"}, DICT},
    {"namespace", dict_or_namespace, {"*"}, NAMESPACE},
    {"raise_exception", raise_exception, {"message"}},
    {"strftime_now", strftime_now, {"format"}},
    {0},
};
