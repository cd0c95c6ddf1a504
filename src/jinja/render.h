/* Runs a parsed template. */
#ifndef WH_JINJA_RENDER_H
#define WH_JINJA_RENDER_H

#include "jinja/syntax.h"

/* The variables of the template, of one pass through a loop, or of one call of a macro. */
typedef struct wh_scope {
    wh_job *job;
    wh_value variables; /* a dict that only this scope holds */
    struct wh_scope *outer;
} wh_scope;

wh_scope *wh_scope_inside(wh_scope *outer);

/* What the statements print. They set their variables in this scope. */
wh_value wh_render(wh_scope *scope, const wh_node *statements);

wh_value wh_evaluate(wh_scope *scope, const wh_node *expression);

/* loop.index and its like. */
wh_value wh_loop_attribute(struct wh_loop *loop, wh_value name);

#endif
