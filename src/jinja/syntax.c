/* The parser's half that reads tags. */
#include "jinja/syntax.h"

#include <string.h>

#include "base/sizes.h"
#include "jinja/parser.h"

static wh_node *parse_statements(wh_parser *p);

/* From the end of an opening tag up to the name in the tag that ends its block. */
static wh_node *parse_block(wh_parser *p, bool in_loop) {
    wh_parser_take(p, ":");
    wh_parser_expect(p, "%}");
    bool outer = p->in_loop;
    p->in_loop = in_loop;
    wh_job_enter(p->job);
    wh_node *body = parse_statements(p);
    wh_job_leave(p->job);
    p->in_loop = outer;
    return body;
}

/* An elif is an `if` that stands alone in the else of the one before. */
static void parse_if(wh_parser *p, wh_node *node) {
    for (;;) {
        node->condition = wh_parse_tuple(p, wh_parse_without_choice);
        node->body = parse_block(p, p->in_loop);
        if (!wh_parser_take(p, "elif")) break;
        node = node->otherwise = wh_parser_make(p, (wh_node){NODE_IF});
    }
    if (wh_parser_take(p, "else")) node->otherwise = parse_block(p, p->in_loop);
    wh_parser_expect(p, "endif");
}

static void parse_for(wh_parser *p, wh_node *node) {
    node->target = wh_parse_tuple(p, wh_parse_target);
    wh_parser_expect(p, "in");
    node->subject = wh_parse_tuple(p, wh_parse_without_choice);
    if (wh_parser_take(p, "if")) node->condition = wh_parse_expression(p);
    if (wh_parser_is_at(p, "recursive"))
        wh_job_fail(p->job, WH_UNSUPPORTED, "a recursive loop is not supported");
    node->body = parse_block(p, true);
    if (wh_parser_take(p, "else")) node->otherwise = parse_block(p, p->in_loop);
    wh_parser_expect(p, "endfor");
}

/* What a block prints, through the filters in its opening tag. */
static wh_node *parse_capture(wh_parser *p, bool starts_with_filter, const char *ending) {
    wh_node *capture = wh_parser_make(p, (wh_node){NODE_CAPTURE});
    wh_node *filtered = starts_with_filter ? wh_parse_filter(p, capture) : capture;
    while (wh_parser_take(p, "|")) filtered = wh_parse_filter(p, filtered);
    capture->body = parse_block(p, false);
    wh_parser_expect(p, ending);
    return filtered;
}

static void parse_set(wh_parser *p, wh_node *node) {
    node->target = wh_parse_tuple(p, wh_parse_target);
    node->subject = wh_parser_take(p, "=") ? wh_parse_tuple(p, wh_parse_expression)
                                           : parse_capture(p, false, "endset");
}

static void parse_filter(wh_parser *p, wh_node *node) {
    node->subject = parse_capture(p, true, "endfilter");
}

/* transformers' own tag, which marks the assistant's words for training. */
static void parse_generation(wh_parser *p, wh_node *node) {
    node->subject = parse_capture(p, false, "endgeneration");
}

static wh_node *parse_parameter(wh_parser *p) {
    wh_node *parameter = wh_parse_named(p, NODE_KEYWORD, NULL);
    if (wh_parser_take(p, "=")) parameter->subject = wh_parse_expression(p);
    return parameter;
}

static void parse_macro(wh_parser *p, wh_node *node) {
    *node = *wh_parse_named(p, NODE_MACRO, NULL);
    wh_parser_expect(p, "(");
    node->arguments = wh_parse_until(p, ")", parse_parameter);
    node->body = parse_block(p, false);
    wh_parser_expect(p, "endmacro");
}

static void parse_jump(wh_parser *p, wh_node *node) {
    if (p->in_loop) return;
    wh_job_fail(p->job, WH_UNSUPPORTED, "%s is supported only directly inside a loop", node->name);
}

static wh_node *parse_tag(wh_parser *p) {
    static const struct {
        const char *name;
        wh_node_type type;
        void (*parse)(wh_parser *p, wh_node *node);
    } tags[] = {
        {"if", NODE_IF, parse_if},
        {"for", NODE_FOR, parse_for},
        {"set", NODE_SET, parse_set},
        {"macro", NODE_MACRO, parse_macro},
        {"filter", NODE_PRINT, parse_filter},
        {"generation", NODE_PRINT, parse_generation},
        {"break", NODE_BREAK, parse_jump},
        {"continue", NODE_CONTINUE, parse_jump},
    };
    for (size_t i = 0; i < WH_COUNT(tags); i++) {
        if (!wh_parser_is_at(p, tags[i].name)) continue;
        wh_node *node = wh_parse_named(p, tags[i].type, NULL);
        tags[i].parse(p, node);
        wh_parser_expect(p, "%}");
        return node;
    }
    if (p->token.type != TOKEN_NAME) wh_parser_expect(p, "the name of a tag");
    wh_job_fail(p->job, WH_UNSUPPORTED, "the tag %s is not supported", p->token.word);
}

static wh_node *parse_print(wh_parser *p) {
    wh_node *node = wh_parser_make(p, (wh_node){NODE_PRINT});
    wh_token first = wh_parser_advance(p);
    if (first.type == TOKEN_TEXT) {
        node->subject = wh_parser_make(p, (wh_node){NODE_CONSTANT, .constant = first.constant});
    } else {
        node->subject = wh_parse_tuple(p, wh_parse_expression);
        wh_parser_expect(p, "}}");
    }
    return node;
}

static bool ends_block(const wh_parser *p) {
    return wh_parser_is_at(p, "else") || wh_parser_is_at(p, "elif") ||
           strncmp(p->token.word, "end", 3) == 0;
}

static wh_node *parse_statements(wh_parser *p) {
    wh_node *first = NULL;
    for (wh_node **link = &first; p->token.type != TOKEN_END; link = &(*link)->next) {
        if (!wh_parser_take(p, "{%")) *link = parse_print(p);
        else if (ends_block(p)) break;
        else *link = parse_tag(p);
    }
    return first;
}

const wh_node *wh_template_parse(wh_job *job, wh_span source) {
    wh_parser p = {job, wh_lexer_start(job, source)};
    wh_parser_advance(&p);
    wh_node *statements = parse_statements(&p);
    if (p.token.type != TOKEN_END) wh_job_fail(job, WH_CORRUPT, "unexpected %s", p.token.word);
    return statements;
}
