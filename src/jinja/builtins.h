/* The functions, filters, tests and methods that templates call, each a row of a table. */
#ifndef WH_JINJA_BUILTINS_H
#define WH_JINJA_BUILTINS_H

#include "jinja/value.h"

enum { WH_MAX_PARAMETERS = 4 };

typedef struct wh_arguments {
    wh_vm *vm;
    wh_value self;                      /* what is filtered or tested, or owns the method */
    wh_value args, kwargs;              /* the arguments as they were written: a list and a dict */
    wh_value params[WH_MAX_PARAMETERS]; /* the same, by parameter; ABSENT for one left out */
    const struct wh_builtin *builtin;
} wh_arguments;

/* A table ends with a row that has no name. */
typedef struct wh_builtin {
    const char *name;
    wh_value (*run)(const wh_arguments *call);
    const char *parameters[WH_MAX_PARAMETERS + 1]; /* "*": it reads args and kwargs itself */
    unsigned variant;                              /* tells apart the rows that share a function */
} wh_builtin;

extern const wh_builtin wh_functions[], wh_string_filters[], wh_string_methods[];

/* NULL if the table has no such name. */
const wh_builtin *wh_builtin_find(const wh_builtin *table, wh_value name);

/* These refuse a name that they lack. */
const wh_builtin *wh_filter_find(wh_vm *vm, wh_value name);
const wh_builtin *wh_test_find(wh_vm *vm, wh_value name);

/* call has its vm, self, args and kwargs. */
wh_value wh_builtin_run(const wh_builtin *builtin, wh_arguments call);

/* The argument for a parameter, which must be of one of the kinds. */
wh_value wh_required(const wh_arguments *call, int parameter, unsigned kinds);
/* The same, but `otherwise` stands in for one that is left out or none. */
wh_value wh_optional(const wh_arguments *call, int parameter, unsigned kinds, wh_value otherwise);

/* What a value of the kind FUNCTION calls: a builtin on self, or a macro. */
typedef struct wh_function {
    const wh_builtin *builtin;
    wh_value self;
    const struct wh_ast *macro;
    struct wh_scope *scope; /* in which the macro was defined */
} wh_function;

wh_value wh_function_value(wh_vm *vm, wh_function function);

/* owner.key and owner[key]. Each falls back on the other, and then gives an undefined value. */
wh_value wh_get_attribute(wh_vm *vm, wh_value owner, wh_value key);
wh_value wh_get_item(wh_vm *vm, wh_value owner, wh_value key);

#endif
