/* Expressions: names, calls and the operators that choose what to evaluate. */
#include <string.h>

#include "base/sizes.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/render.h"

static wh_value look_up(wh_scope *scope, const wh_node *name) {
    static const char *const refused[] = {"varargs", "kwargs", "caller",
                                          "cycler",  "joiner", "lipsum"};
    for (const wh_scope *s = scope; s; s = s->outer) {
        wh_value found = wh_dict_get(s->job, s->variables, name->constant);
        if (found.kind != ABSENT) return found;
    }
    const wh_builtin *function = wh_builtin_find(wh_functions, name->constant);
    if (function) return wh_function_value(scope->job, (wh_function){function});
    for (size_t i = 0; i < WH_COUNT(refused); i++)
        if (strcmp(name->name, refused[i]) == 0)
            wh_job_fail(scope->job, WH_UNSUPPORTED, "%s is not supported", name->name);
    return (wh_value){UNDEFINED, .name = name->name};
}

static wh_value make_container(wh_scope *scope, const wh_node *node) {
    wh_value made = node->constant;
    for (const wh_node *part = node->arguments; part; part = part->next) {
        wh_value item = wh_evaluate(scope, part);
        if (made.kind != DICT) {
            wh_list_push(scope->job, &made, item);
            continue;
        }
        wh_value_expect(scope->job, item, ~(LIST | DICT), "the key of a dict");
        part = part->next;
        wh_dict_set(scope->job, &made, item, wh_evaluate(scope, part));
    }
    return made;
}

static wh_value select_member(wh_scope *scope, const wh_node *node, wh_value owner) {
    bool is_item = node->type == NODE_ITEM;
    wh_value key = is_item ? wh_evaluate(scope, node->arguments) : node->constant;
    if (owner.kind == LOOP) return wh_loop_attribute(owner.loop, key);
    if (is_item) return wh_get_item(scope->job, owner, key);
    wh_value found = wh_get_attribute(scope->job, owner, key);
    if (found.kind == UNDEFINED) found.name = node->name;
    return found;
}

static wh_value slice(wh_scope *scope, const wh_node *node, wh_value sequence) {
    wh_value start = wh_evaluate(scope, node->arguments);
    wh_value stop = wh_evaluate(scope, node->arguments->next);
    wh_value step = wh_evaluate(scope, node->arguments->next->next);
    return wh_slice(scope->job, sequence, start, stop, step);
}

static wh_call prepare_call(wh_scope *scope, const wh_node *node, wh_value self) {
    wh_call call = {scope->job, self, {LIST}, {DICT}};
    for (const wh_node *argument = node->arguments; argument; argument = argument->next) {
        if (argument->type != NODE_KEYWORD)
            wh_list_push(call.job, &call.listed, wh_evaluate(scope, argument));
        else
            wh_dict_set(call.job, &call.named, argument->constant,
                        wh_evaluate(scope, argument->subject));
    }
    return call;
}

static wh_value call_macro(const wh_function *function, wh_call call) {
    wh_scope *scope = wh_scope_inside(function->scope);
    size_t listed = 0, named = 0;
    for (const wh_node *parameter = function->macro->arguments; parameter;
         parameter = parameter->next) {
        wh_value given = wh_dict_get(call.job, call.named, parameter->constant);
        if (listed < call.listed.length) given = call.listed.items[listed++];
        else if (given.kind != ABSENT) named += 2;
        else if (parameter->subject) given = wh_evaluate(scope, parameter->subject);
        else given = (wh_value){UNDEFINED, .name = parameter->name};
        wh_dict_set(call.job, &scope->variables, parameter->constant, given);
    }
    if (listed < call.listed.length || named < call.named.length)
        wh_job_fail(call.job, WH_INVALID, "the macro %s does not take all these arguments",
                    function->macro->name);
    return wh_render(scope, function->macro->body);
}

static wh_value call_function(wh_scope *scope, const wh_node *node, wh_value callee) {
    if (callee.kind == UNDEFINED && callee.name)
        wh_job_fail(scope->job, WH_UNSUPPORTED, "the %s %s is not supported",
                    node->subject->type == NODE_ATTRIBUTE ? "method" : "function", callee.name);
    const wh_function *function = wh_value_expect(scope->job, callee, FUNCTION, "a call").function;
    wh_call call = prepare_call(scope, node, function->self);
    return function->macro ? call_macro(function, call) : wh_builtin_run(function->builtin, call);
}

static wh_value apply_unary(wh_job *job, const char *symbol, wh_value operand) {
    if (strcmp(symbol, "not") == 0) return wh_boolean(!wh_value_is_true(operand));
    wh_value_expect(job, operand, NUMBER, symbol);
    return wh_operate(job, "*", wh_integer(*symbol == '-' ? -1 : 1), operand);
}

static wh_value apply_binary(wh_scope *scope, const wh_node *node, wh_value left) {
    bool is_or = strcmp(node->name, "or") == 0;
    if (!is_or && strcmp(node->name, "and") != 0)
        return wh_operate(scope->job, node->name, left, wh_evaluate(scope, node->arguments));
    return wh_value_is_true(left) == is_or ? left : wh_evaluate(scope, node->arguments);
}

static wh_value compare_chain(wh_scope *scope, const wh_node *node, wh_value left) {
    for (const wh_node *link = node->arguments; link; link = link->next) {
        wh_value right = wh_evaluate(scope, link->subject);
        if (!wh_compare(scope->job, link->name, left, right)) return wh_boolean(false);
        left = right;
    }
    return wh_boolean(true);
}

/* For the nodes that begin by evaluating their subject. */
static wh_value apply(wh_scope *scope, const wh_node *node) {
    wh_job *job = scope->job;
    wh_value subject = wh_evaluate(scope, node->subject);
    job->line = node->line;
    switch (node->type) {
    case NODE_ATTRIBUTE:
    case NODE_ITEM: return select_member(scope, node, subject);
    case NODE_SLICE: return slice(scope, node, subject);
    case NODE_CALL: return call_function(scope, node, subject);
    case NODE_UNARY: return apply_unary(job, node->name, subject);
    case NODE_BINARY: return apply_binary(scope, node, subject);
    case NODE_COMPARE: return compare_chain(scope, node, subject);
    default: {
        const wh_builtin *builtin = node->type == NODE_TEST ? wh_test_find(job, node->constant)
                                                            : wh_filter_find(job, node->constant);
        return wh_builtin_run(builtin, prepare_call(scope, node, subject));
    }
    }
}

static wh_value choose(wh_scope *scope, const wh_node *node) {
    bool holds = wh_value_is_true(wh_evaluate(scope, node->condition));
    const wh_node *chosen = holds ? node->subject : node->otherwise;
    return chosen ? wh_evaluate(scope, chosen) : (wh_value){UNDEFINED};
}

wh_value wh_evaluate(wh_scope *scope, const wh_node *expression) {
    wh_value result;
    wh_job_enter(scope->job);
    switch (expression->type) {
    case NODE_CONSTANT: result = expression->constant; break;
    case NODE_NAME: result = look_up(scope, expression); break;
    case NODE_CONTAINER: result = make_container(scope, expression); break;
    case NODE_CHOICE: result = choose(scope, expression); break;
    case NODE_CAPTURE: result = wh_render(wh_scope_inside(scope), expression->body); break;
    default: result = apply(scope, expression);
    }
    wh_job_leave(scope->job);
    return result;
}
