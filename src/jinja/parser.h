/* The parser's state, and its half that reads expressions. */
#ifndef WH_JINJA_PARSER_H
#define WH_JINJA_PARSER_H

#include "jinja/lexer.h"
#include "jinja/syntax.h"

typedef struct wh_parser {
    wh_job *job;
    wh_lexer lexer;
    wh_token token; /* the next to be read */
    bool in_loop;
} wh_parser;

/* Returns the token that it moves past. */
wh_token wh_parser_advance(wh_parser *p);

/* These look for a name or a symbol. */
bool wh_parser_is_at(const wh_parser *p, const char *word);
bool wh_parser_take(wh_parser *p, const char *word);
void wh_parser_expect(wh_parser *p, const char *word);

/* A copy of the node, on the line of the next token. */
wh_node *wh_parser_make(wh_parser *p, wh_node node);

/* A node with the name that comes next. */
wh_node *wh_parse_named(wh_parser *p, wh_node_type type, wh_node *subject);

/* One of these for each place where an expression may stand. */
wh_node *wh_parse_expression(wh_parser *p);
wh_node *wh_parse_without_choice(wh_parser *p); /* where a following `if` is not its own */
wh_node *wh_parse_target(wh_parser *p);

/* One element, or a tuple of several with commas between. */
wh_node *wh_parse_tuple(wh_parser *p, wh_node *(*parse_element)(wh_parser *));

/* A chain of elements with commas between, up to and past the closing bracket. */
wh_node *wh_parse_until(wh_parser *p, const char *closing, wh_node *(*parse)(wh_parser *));

/* A filter's name and arguments. */
wh_node *wh_parse_filter(wh_parser *p, wh_node *subject);

#endif
