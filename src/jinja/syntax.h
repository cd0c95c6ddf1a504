/* A parsed template: a tree that never changes. */
#ifndef WH_JINJA_SYNTAX_H
#define WH_JINJA_SYNTAX_H

#include "jinja/value.h"

/* Beside each, where a node keeps its parts. Plurals are chains through `next`. */
typedef enum wh_node_type {
    NODE_CONSTANT,  /* constant */
    NODE_NAME,      /* name */
    NODE_CONTAINER, /* [arguments], of the constant's kind */
    NODE_ATTRIBUTE, /* subject.name */
    NODE_ITEM,      /* subject[arguments], which is one key */
    NODE_SLICE,     /* subject[arguments], which are three bounds */
    NODE_CALL,      /* subject(arguments) */
    NODE_FILTER,    /* subject | name(arguments) */
    NODE_TEST,      /* subject is name(arguments) */
    NODE_KEYWORD,   /* name=subject, among arguments; a macro's may have no subject */
    NODE_UNARY,     /* name subject, where the name is not, - or + */
    NODE_BINARY,    /* subject name arguments, which is one operand */
    NODE_COMPARE,   /* subject arguments, each of which is NODE_UNARY, such as `< 3` */
    NODE_CHOICE,    /* subject if condition else otherwise */
    NODE_CAPTURE,   /* what the body prints */

    NODE_PRINT, /* {{ subject }} */
    NODE_IF,    /* if condition: body, else: otherwise */
    NODE_FOR,   /* for target in subject if condition: body, else: otherwise */
    NODE_SET,   /* set target = subject */
    NODE_MACRO, /* macro name(arguments): body */
    NODE_BREAK,
    NODE_CONTINUE,
} wh_node_type;

typedef struct wh_node {
    wh_node_type type;
    int line;
    const char *name;
    wh_value constant; /* with a name, that as a string */
    struct wh_node *subject, *arguments, *target, *condition, *body, *otherwise, *next;
} wh_node;

/* The template's statements. A tag that is not implemented is refused here. */
const wh_node *wh_template_parse(wh_job *job, wh_span source);

#endif
