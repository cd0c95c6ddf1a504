/* Cuts a template into tokens, with Jinja's trim_blocks and lstrip_blocks. */
#ifndef WH_JINJA_LEXER_H
#define WH_JINJA_LEXER_H

#include "jinja/value.h"

typedef struct wh_token {
    enum { TOKEN_END, TOKEN_TEXT, TOKEN_SYMBOL, TOKEN_NAME, TOKEN_CONSTANT } type;
    const char *word;  /* a name, a symbol such as "==", "{%" or "}}", or a description */
    wh_value constant; /* also of TOKEN_TEXT */
    int line;
} wh_token;

/* A copy of a lexer reads ahead without moving the original. */
typedef struct wh_lexer {
    wh_job *job;
    const char *start, *at; /* of text that ends with a NUL */
    const char *counted;    /* up to where `line` has been counted */
    int line;
    const char *closing; /* "}}" or "%}" inside a tag; otherwise NULL */
    int brackets;        /* that are open inside the tag */
} wh_lexer;

wh_lexer wh_lexer_start(wh_job *job, wh_span source);
wh_token wh_lexer_next(wh_lexer *lexer);

#endif
