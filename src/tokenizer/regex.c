/* Compiles and runs PCRE2 patterns, with limits that grow with the length of the text. */
#include "tokenizer/regex.h"

#include <stdlib.h>

#include "base/sizes.h"

enum {
    MAX_PATTERN_BYTES = 1 << 16,
    FIRST_STACK_BYTES = 1 << 20,
    /* A match may take this many steps, so that only runaway backtracking is stopped. */
    BASE_STEPS = 10 * 1000 * 1000,
    STEPS_PER_BYTE = 64,
};

static wh_status fail(wh_status status, const char *doing, int error) {
    PCRE2_UCHAR cause[256];
    pcre2_get_error_message(error, cause, sizeof cause);
    return WH_FAIL(status, "%s: %s", doing, (const char *)cause);
}

static wh_status no_memory(void) { return WH_FAIL(WH_NO_MEMORY, "out of memory for a regex"); }

static wh_status compile(wh_span pattern, uint32_t options, pcre2_code **regex) {
    int error;
    PCRE2_SIZE offset;
    *regex = pcre2_compile((PCRE2_SPTR)pattern.data, pattern.length, options | PCRE2_UTF, &error,
                           &offset, NULL);
    if (!*regex) return fail(WH_CORRUPT, "the regex does not compile", error);
    /* Where this fails, as without executable memory, pcre2_match interprets the pattern. */
    pcre2_jit_compile(*regex, PCRE2_JIT_COMPLETE);
    return WH_OK;
}

wh_status wh_regex_compile(const char *pattern, bool literal, pcre2_code **regex) {
    size_t length = strlen(pattern);
    WH_TRY(wh_check_range("the length of a pattern", length, 0, MAX_PATTERN_BYTES));
    if (literal) return compile((wh_span){pattern, length}, PCRE2_LITERAL, regex);
    wh_list translation = {0};
    wh_status status = wh_regex_translate(pattern, &translation);
    if (status == WH_OK)
        status =
            compile(wh_list_span(&translation), PCRE2_MULTILINE | PCRE2_NO_AUTO_CAPTURE, regex);
    free(translation.data);
    return status == WH_OK ? WH_OK : WH_FAIL(status, "%s, in %s", wh_last_error(), pattern);
}

void wh_matcher_free(wh_matcher *matcher) {
    pcre2_match_data_free(matcher->match);
    pcre2_match_context_free(matcher->context);
    pcre2_jit_stack_free(matcher->stack);
}

/* Only a repeated group needs more than the default stack: some bytes for each repeat. */
static wh_status grow_stack(wh_matcher *matcher) {
    size_t bytes = matcher->stack ? wh_size_mul(matcher->stack_bytes, 4) : FIRST_STACK_BYTES;
    pcre2_jit_stack_free(matcher->stack);
    matcher->stack = pcre2_jit_stack_create(FIRST_STACK_BYTES, bytes, NULL);
    matcher->stack_bytes = bytes;
    pcre2_jit_stack_assign(matcher->context, NULL, matcher->stack);
    return matcher->stack ? WH_OK : no_memory();
}

wh_status wh_regex_find(const pcre2_code *regex, wh_matcher *matcher, wh_span text, size_t from,
                        wh_match *match) {
    if (!matcher->match) matcher->match = pcre2_match_data_create(1, NULL);
    if (!matcher->context) matcher->context = pcre2_match_context_create(NULL);
    if (!matcher->match || !matcher->context) return no_memory();
    pcre2_set_match_limit(matcher->context,
                          wh_min(BASE_STEPS + STEPS_PER_BYTE * text.length, UINT32_MAX));
    int result;
    while ((result = pcre2_match(regex, (PCRE2_SPTR)text.data, text.length, from,
                                 PCRE2_NO_UTF_CHECK, matcher->match, matcher->context)) ==
           PCRE2_ERROR_JIT_STACKLIMIT)
        WH_TRY(grow_stack(matcher));
    if (result < 0 && result != PCRE2_ERROR_NOMATCH)
        return fail(WH_UNSUPPORTED, "the tokenizer's regex gave up on this text", result);
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(matcher->match);
    *match = result < 0 ? (wh_match){0} : (wh_match){true, bounds[0], bounds[1]};
    return WH_OK;
}
