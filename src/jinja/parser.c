/* Expressions, by recursive descent with Jinja's precedence. */
#include "jinja/parser.h"

#include <string.h>

#include "base/sizes.h"

wh_token wh_parser_advance(wh_parser *p) {
    wh_token passed = p->token;
    p->token = wh_lexer_next(&p->lexer);
    return passed;
}

static bool is_word(wh_token token, const char *word) {
    return (token.type == TOKEN_NAME || token.type == TOKEN_SYMBOL) && !strcmp(token.word, word);
}

bool wh_parser_is_at(const wh_parser *p, const char *word) { return is_word(p->token, word); }

/* words ends with NULL. */
static bool is_at_any(const wh_parser *p, const char *const *words) {
    while (*words && !wh_parser_is_at(p, *words)) words++;
    return *words != NULL;
}

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

static bool comes_second(const wh_parser *p, const char *word) {
    wh_lexer ahead = p->lexer;
    return is_word(wh_lexer_next(&ahead), word);
}

bool wh_parser_take(wh_parser *p, const char *word) {
    if (!wh_parser_is_at(p, word)) return false;
    wh_parser_advance(p);
    return true;
}

static _Noreturn void unexpected(wh_parser *p, const char *wanted) {
    wh_job_fail(p->job, WH_CORRUPT, "expected %s, but found %s", wanted, p->token.word);
}

void wh_parser_expect(wh_parser *p, const char *word) {
    if (!wh_parser_take(p, word)) unexpected(p, word);
}

wh_node *wh_parser_make(wh_parser *p, wh_node node) {
    wh_node *made = wh_job_allocate(p->job, 1, sizeof *made);
    *made = node;
    made->line = p->token.line;
    return made;
}

static wh_node *make_constant(wh_parser *p, wh_value constant) {
    return wh_parser_make(p, (wh_node){NODE_CONSTANT, .constant = constant});
}

/* A node that is named by the next token, which is passed. */
static wh_node *take_as(wh_parser *p, wh_node_type type, wh_node *subject) {
    wh_node *made = wh_parser_make(p, (wh_node){type, .name = p->token.word, .subject = subject});
    wh_parser_advance(p);
    return made;
}

wh_node *wh_parse_named(wh_parser *p, wh_node_type type, wh_node *subject) {
    if (p->token.type != TOKEN_NAME) unexpected(p, "a name");
    wh_node *named = take_as(p, type, subject);
    named->constant = wh_word(p->job, named->name);
    return named;
}

wh_node *wh_parse_until(wh_parser *p, const char *closing, wh_node *(*parse)(wh_parser *)) {
    wh_node *first = NULL, **link = &first;
    while (!wh_parser_take(p, closing)) {
        for (*link = parse(p); *link;) link = &(*link)->next;
        if (!wh_parser_take(p, ",") && !wh_parser_is_at(p, closing)) unexpected(p, closing);
    }
    return first;
}

static wh_node *parse_pair(wh_parser *p) {
    wh_node *key = wh_parse_expression(p);
    wh_parser_expect(p, ":");
    key->next = wh_parse_expression(p);
    return key;
}

static wh_node *parse_argument(wh_parser *p) {
    if (is_at_any(p, WORDS("*", "**")))
        wh_job_fail(p->job, WH_UNSUPPORTED, "unpacking arguments with %s is not supported",
                    p->token.word);
    if (p->token.type != TOKEN_NAME || !comes_second(p, "=")) return wh_parse_expression(p);
    wh_node *keyword = wh_parse_named(p, NODE_KEYWORD, NULL);
    wh_parser_advance(p);
    keyword->subject = wh_parse_expression(p);
    return keyword;
}

static wh_node *make_container(wh_parser *p, wh_kind kind, wh_node *elements) {
    return wh_parser_make(p, (wh_node){NODE_CONTAINER, .constant = {kind}, .arguments = elements});
}

static wh_node *parse_constant(wh_parser *p) {
    wh_value constant = wh_parser_advance(p).constant;
    while (constant.kind == STRING && p->token.type == TOKEN_CONSTANT &&
           p->token.constant.kind == STRING)
        wh_value_append(p->job, &constant, wh_parser_advance(p).constant);
    constant.room = NULL; /* renderings share the constant, so none may grow it in place */
    return make_constant(p, constant);
}

static wh_node *parse_primary(wh_parser *p) {
    if (p->token.type == TOKEN_CONSTANT) return parse_constant(p);
    if (wh_parser_take(p, "true") || wh_parser_take(p, "True"))
        return make_constant(p, wh_boolean(true));
    if (wh_parser_take(p, "false") || wh_parser_take(p, "False"))
        return make_constant(p, wh_boolean(false));
    if (wh_parser_take(p, "none") || wh_parser_take(p, "None"))
        return make_constant(p, (wh_value){NONE});
    if (p->token.type == TOKEN_NAME) return wh_parse_named(p, NODE_NAME, NULL);
    if (wh_parser_take(p, "["))
        return make_container(p, LIST, wh_parse_until(p, "]", wh_parse_expression));
    if (wh_parser_take(p, "{")) return make_container(p, DICT, wh_parse_until(p, "}", parse_pair));
    if (!wh_parser_take(p, "(")) unexpected(p, "an expression");
    wh_node *inner = wh_parser_is_at(p, ")") ? make_container(p, TUPLE, NULL)
                                             : wh_parse_tuple(p, wh_parse_expression);
    wh_parser_expect(p, ")");
    return inner;
}

static wh_node *parse_bound(wh_parser *p) {
    return is_at_any(p, WORDS(":", "]")) ? make_constant(p, (wh_value){NONE})
                                         : wh_parse_expression(p);
}

static wh_node *parse_subscript(wh_parser *p, wh_node *subject) {
    wh_node *item = take_as(p, NODE_ITEM, subject);
    item->arguments = wh_parser_is_at(p, ":") ? parse_bound(p) : wh_parse_expression(p);
    if (wh_parser_take(p, ":")) {
        item->type = NODE_SLICE;
        wh_node *stop = item->arguments->next = parse_bound(p);
        stop->next = wh_parser_take(p, ":") ? parse_bound(p) : make_constant(p, (wh_value){NONE});
    }
    wh_parser_expect(p, "]");
    return item;
}

static wh_node *parse_postfix(wh_parser *p, wh_node *node) {
    for (;;) {
        if (wh_parser_is_at(p, "[")) {
            node = parse_subscript(p, node);
        } else if (wh_parser_is_at(p, "(")) {
            node = take_as(p, NODE_CALL, node);
            node->arguments = wh_parse_until(p, ")", parse_argument);
        } else if (!wh_parser_take(p, ".")) {
            return node;
        } else if (p->token.constant.kind == INTEGER) {
            node = wh_parser_make(p, (wh_node){NODE_ITEM, .subject = node});
            node->arguments = parse_constant(p);
        } else {
            node = wh_parse_named(p, NODE_ATTRIBUTE, node);
        }
    }
}

wh_node *wh_parse_filter(wh_parser *p, wh_node *subject) {
    wh_node *filter = wh_parse_named(p, NODE_FILTER, subject);
    if (wh_parser_take(p, "(")) filter->arguments = wh_parse_until(p, ")", parse_argument);
    return filter;
}

/* One argument needs no parentheses: `n is divisibleby 3`. */
static wh_node *parse_test(wh_parser *p, wh_node *subject) {
    wh_node *negation = wh_parser_is_at(p, "not") ? take_as(p, NODE_UNARY, NULL) : NULL;
    wh_node *test = wh_parse_named(p, NODE_TEST, subject);
    if (wh_parser_take(p, "(")) test->arguments = wh_parse_until(p, ")", parse_argument);
    else if (p->token.type == TOKEN_SYMBOL ? is_at_any(p, WORDS("[", "{"))
                                           : !is_at_any(p, WORDS("else", "or", "and")))
        test->arguments = parse_postfix(p, parse_primary(p));
    if (!negation) return test;
    negation->subject = test;
    return negation;
}

static wh_node *parse_signed(wh_parser *p) {
    if (!is_at_any(p, WORDS("-", "+"))) return parse_postfix(p, parse_primary(p));
    wh_job_enter(p->job);
    wh_node *sign = take_as(p, NODE_UNARY, NULL);
    sign->subject = parse_signed(p);
    wh_job_leave(p->job);
    return sign;
}

static wh_node *parse_filtered(wh_parser *p) {
    wh_node *node = parse_signed(p);
    for (;;) {
        if (wh_parser_take(p, "|")) node = wh_parse_filter(p, node);
        else if (wh_parser_take(p, "is")) node = parse_test(p, node);
        else return node;
    }
}

/* From the loosest to the tightest. Negation and comparisons lie between `and` and the sums. */
static const char *const operators[][5] = {
    {"or"}, {"and"}, {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"},
};
enum { LEVEL_OR, LEVEL_AND, LEVEL_SUM };

static wh_node *parse_negation(wh_parser *p);
static wh_node *parse_binary(wh_parser *p, size_t level);

static wh_node *parse_operand(wh_parser *p, size_t level) {
    if (level == LEVEL_AND) return parse_negation(p);
    return level + 1 < WH_COUNT(operators) ? parse_binary(p, level + 1) : parse_filtered(p);
}

static wh_node *parse_binary(wh_parser *p, size_t level) {
    wh_node *node = parse_operand(p, level);
    while (is_at_any(p, operators[level])) {
        node = take_as(p, NODE_BINARY, node);
        node->arguments = parse_operand(p, level);
    }
    return node;
}

static wh_node *parse_comparison(wh_parser *p) {
    wh_node *first = parse_binary(p, LEVEL_SUM), *others = NULL, **link = &others;
    while (is_at_any(p, WORDS("==", "!=", "<", "<=", ">", ">=", "in", "not"))) {
        *link = take_as(p, NODE_UNARY, NULL);
        if (strcmp((*link)->name, "not") == 0) {
            wh_parser_expect(p, "in");
            (*link)->name = "not in";
        }
        (*link)->subject = parse_binary(p, LEVEL_SUM);
        link = &(*link)->next;
    }
    if (!others) return first;
    return wh_parser_make(p, (wh_node){NODE_COMPARE, .subject = first, .arguments = others});
}

static wh_node *parse_negation(wh_parser *p) {
    wh_job_enter(p->job);
    wh_node *node = wh_parser_is_at(p, "not") ? take_as(p, NODE_UNARY, NULL) : NULL;
    if (node) node->subject = parse_negation(p);
    else node = parse_comparison(p);
    wh_job_leave(p->job);
    return node;
}

wh_node *wh_parse_without_choice(wh_parser *p) { return parse_binary(p, LEVEL_OR); }

wh_node *wh_parse_expression(wh_parser *p) {
    wh_node *node = wh_parse_without_choice(p);
    while (wh_parser_is_at(p, "if")) {
        node = take_as(p, NODE_CHOICE, node);
        node->condition = wh_parse_without_choice(p);
        wh_job_enter(p->job);
        if (wh_parser_take(p, "else")) node->otherwise = wh_parse_expression(p);
        wh_job_leave(p->job);
    }
    return node;
}

wh_node *wh_parse_target(wh_parser *p) {
    if (!wh_parser_take(p, "(")) {
        wh_node *name = wh_parse_named(p, NODE_NAME, NULL);
        return wh_parser_take(p, ".") ? wh_parse_named(p, NODE_ATTRIBUTE, name) : name;
    }
    wh_job_enter(p->job);
    wh_node *inner = wh_parse_tuple(p, wh_parse_target);
    wh_job_leave(p->job);
    wh_parser_expect(p, ")");
    return inner;
}

wh_node *wh_parse_tuple(wh_parser *p, wh_node *(*parse_element)(wh_parser *)) {
    wh_node *first = parse_element(p), *last = first;
    if (!wh_parser_is_at(p, ",")) return first;
    while (wh_parser_take(p, ",") && !is_at_any(p, WORDS(")", "}}", "%}")))
        last = last->next = parse_element(p);
    return make_container(p, TUPLE, first);
}
