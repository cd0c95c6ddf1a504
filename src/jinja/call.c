/* Finds a builtin in its table, and binds a call's arguments to its parameters. */
#include "jinja/builtins.h"

const wh_builtin *wh_builtin_find(const wh_builtin *table, wh_value name) {
    while (table->name && !wh_string_is(name, table->name)) table++;
    return table->name ? table : NULL;
}

static void bind(wh_arguments *call) {
    const char *const *parameters = call->builtin->parameters;
    size_t count = 0;
    while (parameters[count]) count++;
    if (call->args.length > count)
        wh_vm_fail(call->vm, WH_UNSUPPORTED, "%s with %zu arguments is not supported",
                   call->builtin->name, call->args.length);
    for (size_t i = 0; i < call->args.length; i++) call->params[i] = call->args.items[i];
    for (size_t i = 0; i < call->kwargs.length; i += 2) {
        size_t at = call->args.length;
        while (at < count && !wh_string_is(call->kwargs.items[i], parameters[at])) at++;
        if (at == count)
            wh_vm_fail(call->vm, WH_UNSUPPORTED, "%s with the argument %s is not supported",
                       call->builtin->name, wh_string_text(call->vm, call->kwargs.items[i]).data);
        call->params[at] = call->kwargs.items[i + 1];
    }
}

wh_value wh_builtin_run(const wh_builtin *builtin, wh_arguments call) {
    call.builtin = builtin;
    if (!builtin->parameters[0] || *builtin->parameters[0] != '*') bind(&call);
    wh_vm_enter(call.vm);
    wh_value result = builtin->run(&call);
    wh_vm_leave(call.vm);
    return result;
}

wh_value wh_required(const wh_arguments *call, int parameter, unsigned kinds) {
    return wh_value_expect(call->vm, call->params[parameter], kinds, call->builtin->name);
}

wh_value wh_optional(const wh_arguments *call, int parameter, unsigned kinds, wh_value otherwise) {
    wh_value_kind kind = call->params[parameter].kind;
    return kind == ABSENT || kind == NONE ? otherwise : wh_required(call, parameter, kinds);
}
