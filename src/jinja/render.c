/* Statements: printing, branches, loops and assignments. */
#include "jinja/render.h"

#include "jinja/builtins.h"
#include "jinja/print.h"

typedef enum flow { GO_ON, BREAK, CONTINUE } flow;

static flow execute(wh_scope *scope, const wh_node *statements, wh_value *out);

wh_scope *wh_scope_inside(wh_scope *outer) {
    wh_scope *inner = wh_job_allocate(outer->job, 1, sizeof *inner);
    *inner = (wh_scope){outer->job, {DICT}, outer};
    return inner;
}

static void assign(wh_scope *scope, const wh_node *target, wh_value value) {
    wh_job *job = scope->job;
    if (target->type == NODE_NAME) {
        wh_dict_set(job, &scope->variables, target->constant, value);
    } else if (target->type == NODE_ATTRIBUTE) {
        wh_value owner = wh_evaluate(scope, target->subject);
        wh_value_expect(job, owner, NAMESPACE, "setting an attribute");
        wh_dict_set(job, owner.dict, target->constant, value);
    } else {
        wh_value items = wh_value_items(job, value);
        const wh_node *part = target->arguments;
        size_t i = 0;
        for (; part && i < items.length; part = part->next) assign(scope, part, items.items[i++]);
        if (part || i < items.length)
            wh_job_fail(job, WH_INVALID, "%zu values do not fit these names", items.length);
    }
}

/* As in Jinja, the condition is tried on an item only when the loop needs to know, so it sees what
 * earlier passes did to a namespace. */
typedef struct wh_loop {
    wh_scope *outer;
    const wh_node *node;
    wh_value items, kept; /* all, and those that have passed the condition so far */
    size_t tried, index;
} loop;

/* Whether the loop has an item at this index. */
static bool reaches(loop *l, size_t index) {
    while (l->kept.length <= index && l->tried < l->items.length) {
        wh_value item = l->items.items[l->tried++];
        wh_scope *scope = wh_scope_inside(l->outer);
        assign(scope, l->node->target, item);
        if (wh_value_is_true(wh_evaluate(scope, l->node->condition)))
            wh_list_push(scope->job, &l->kept, item);
    }
    return index < l->kept.length;
}

wh_value wh_loop_attribute(loop *l, wh_value name) {
    wh_value undefined = {UNDEFINED};
    if (wh_string_is(name, "index0")) return wh_integer(l->index);
    if (wh_string_is(name, "index")) return wh_integer(l->index + 1);
    if (wh_string_is(name, "first")) return wh_boolean(l->index == 0);
    if (wh_string_is(name, "last")) return wh_boolean(!reaches(l, l->index + 1));
    if (wh_string_is(name, "previtem")) return l->index ? l->kept.items[l->index - 1] : undefined;
    if (wh_string_is(name, "nextitem"))
        return reaches(l, l->index + 1) ? l->kept.items[l->index + 1] : undefined;
    reaches(l, SIZE_MAX);
    if (wh_string_is(name, "length")) return wh_integer(l->kept.length);
    if (wh_string_is(name, "revindex")) return wh_integer(l->kept.length - l->index);
    if (wh_string_is(name, "revindex0")) return wh_integer(l->kept.length - l->index - 1);
    wh_job *job = l->outer->job;
    wh_job_fail(job, WH_UNSUPPORTED, "loop.%s is not supported",
                wh_string_text(job, wh_value_to_string(job, name)).data);
}

/* Jinja runs the else unless some pass got to the end of the body. */
static flow execute_for(wh_scope *scope, const wh_node *node, wh_value *out) {
    wh_job *job = scope->job;
    wh_value items = wh_value_items(job, wh_evaluate(scope, node->subject));
    wh_value name = wh_word(job, "loop");
    loop *l = wh_job_allocate(job, 1, sizeof *l);
    *l = node->condition ? (loop){scope, node, items, {LIST}} : (loop){scope, node, .kept = items};
    bool completed = false;
    flow last = GO_ON;
    for (size_t i = 0; last != BREAK && reaches(l, i); i++) {
        wh_scope *pass = wh_scope_inside(scope);
        l->index = i;
        wh_dict_set(job, &pass->variables, name, (wh_value){LOOP, .loop = l});
        assign(pass, node->target, l->kept.items[i]);
        last = execute(pass, node->body, out);
        completed |= last == GO_ON;
    }
    return completed ? GO_ON : execute(wh_scope_inside(scope), node->otherwise, out);
}

static void print(wh_job *job, wh_value value, wh_value *out) {
    wh_value text = wh_value_to_string(job, value);
    if (out->length + text.length > job->max_output)
        wh_job_fail(job, WH_UNSUPPORTED, "it prints over %zu characters, the limit for this input",
                    job->max_output);
    wh_value_append(job, out, text);
}

static flow execute_one(wh_scope *scope, const wh_node *node, wh_value *out) {
    wh_job *job = scope->job;
    job->line = node->line;
    switch (node->type) {
    case NODE_IF: {
        bool holds = wh_value_is_true(wh_evaluate(scope, node->condition));
        return execute(scope, holds ? node->body : node->otherwise, out);
    }
    case NODE_FOR: return execute_for(scope, node, out);
    case NODE_BREAK: return BREAK;
    case NODE_CONTINUE: return CONTINUE;
    case NODE_SET: assign(scope, node->target, wh_evaluate(scope, node->subject)); break;
    case NODE_MACRO:
        wh_dict_set(job, &scope->variables, node->constant,
                    wh_function_value(job, (wh_function){.macro = node, .scope = scope}));
        break;
    default: print(job, wh_evaluate(scope, node->subject), out);
    }
    return GO_ON;
}

static flow execute(wh_scope *scope, const wh_node *statements, wh_value *out) {
    flow last = GO_ON;
    wh_job_enter(scope->job);
    for (const wh_node *node = statements; node && last == GO_ON; node = node->next)
        last = execute_one(scope, node, out);
    wh_job_leave(scope->job);
    return last;
}

wh_value wh_render(wh_scope *scope, const wh_node *statements) {
    wh_value out = {STRING};
    execute(scope, statements, &out);
    return out;
}
