/* Searching valid UTF-8 with a pattern of a tokenizer.json. */
#ifndef WH_TOKENIZER_REGEX_H
#define WH_TOKENIZER_REGEX_H

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "tokenizer/text.h"

/* Appends the pattern's equal under PCRE2_UTF | PCRE2_MULTILINE. Syntax that the two engines read
 * differently, and that has no rewrite here, is refused. */
wh_status wh_regex_translate(const char *pattern, wh_list *translation);

/* pattern is in Oniguruma's syntax, or literal. pcre2_code_free releases *regex. */
wh_status wh_regex_compile(const char *pattern, bool literal, pcre2_code **regex);

/* One thread's scratch for any regex. A zeroed struct is ready. */
typedef struct wh_matcher {
    pcre2_match_data *match;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
    size_t stack_bytes;
} wh_matcher;

void wh_matcher_free(wh_matcher *matcher);

typedef struct wh_match {
    bool found;
    size_t start, end;
} wh_match;

/* The first match at or after the offset `from`. */
wh_status wh_regex_find(const pcre2_code *regex, wh_matcher *matcher, wh_span text, size_t from,
                        wh_match *match);

#endif
