/* The pre-tokenizers, each as settings of one kind of stage. */
#include "tokenizer/pre_tokenizer.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "tokenizer/alphabet.h"
#include "tokenizer/unicode.h"

#define GPT2_PATTERN                                                                               \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

/* pattern may be NULL. */
static wh_status add_stage(wh_pre_tokenizer *chain, wh_pre_stage stage, const char *pattern,
                           bool literal) {
    if (chain->count == WH_MAX_PRE_STAGES)
        return WH_FAIL(WH_UNSUPPORTED, "the pre_tokenizer has more than %d stages",
                       WH_MAX_PRE_STAGES);
    if (pattern) WH_TRY(wh_regex_compile(pattern, literal, &stage.split.regex));
    chain->stages[chain->count++] = stage;
    return WH_OK;
}

static wh_status load_byte_level(void *owner, json_t *json) {
    wh_pre_tokenizer *chain = owner;
    int prefix_space, use_regex = true;
    WH_TRY(wh_fields_read(json, "ByteLevel", "{s:b, s?b}", "add_prefix_space", &prefix_space,
                          "use_regex", &use_regex));
    for (int i = 0; i < chain->count; i++)
        if (chain->stages[i].spell_bytes)
            return WH_FAIL(WH_UNSUPPORTED, "a second ByteLevel pre_tokenizer is not supported");
    wh_pre_stage stage = {.prefix = prefix_space ? WH_PREFIX_ALWAYS : WH_PREFIX_NEVER,
                          .spell_bytes = true};
    return add_stage(chain, stage, use_regex ? GPT2_PATTERN : NULL, false);
}

static wh_status load_metaspace(void *chain, json_t *json) {
    wh_metaspace metaspace;
    WH_TRY(wh_metaspace_read(json, &metaspace));
    wh_pre_stage stage = {.prefix = metaspace.prefix,
                          .space = metaspace.space,
                          .split.behavior = WH_MERGED_WITH_NEXT};
    return add_stage(chain, stage, metaspace.split ? metaspace.space.data : NULL, true);
}

static wh_status load_split(void *chain, json_t *json) {
    const char *regex = NULL, *string = NULL, *behavior;
    int invert;
    WH_TRY(wh_fields_read(json, "Split", "{s:{s?s, s?s}, s:s, s:b}", "pattern", "Regex", &regex,
                          "String", &string, "behavior", &behavior, "invert", &invert));
    if (!regex == !string)
        return WH_FAIL(WH_CORRUPT, "Split: the pattern must be one Regex or one String");
    wh_pre_stage stage = {.split.invert = invert};
    WH_TRY(wh_behavior_parse(behavior, &stage.split.behavior));
    return add_stage(chain, stage, regex ? regex : string, !regex);
}

static wh_status load_digits(void *chain, json_t *json) {
    int individual;
    WH_TRY(wh_fields_read(json, "Digits", "{s:b}", "individual_digits", &individual));
    wh_pre_stage stage = {.split.behavior = individual ? WH_ISOLATED : WH_CONTIGUOUS};
    return add_stage(chain, stage, wh_digit_pattern, false);
}

static wh_status load_punctuation(void *chain, json_t *json) {
    const char *behavior = "Isolated";
    WH_TRY(wh_fields_read(json, "Punctuation", "{s?s}", "behavior", &behavior));
    wh_pre_stage stage = {0};
    WH_TRY(wh_behavior_parse(behavior, &stage.split.behavior));
    return add_stage(chain, stage, wh_punctuation_pattern, false);
}

wh_status wh_pre_tokenizer_load(wh_pre_tokenizer *chain, json_t *file) {
    static const wh_stage_type types[] = {
        {"ByteLevel", load_byte_level}, {"Metaspace", load_metaspace},     {"Split", load_split},
        {"Digits", load_digits},        {"Punctuation", load_punctuation},
    };
    static const wh_part part = {"pre_tokenizer", "pretokenizers", types, WH_COUNT(types)};
    return wh_part_load(&part, file, chain);
}

void wh_pre_tokenizer_free(wh_pre_tokenizer *chain) {
    for (int i = 0; i < chain->count; i++) pcre2_code_free(chain->stages[i].split.regex);
}

/* The piece has been rewritten into a list. */
static wh_span moved(wh_pre_run *shared, wh_span piece, const wh_list *list) {
    if (piece.data == shared->origin) shared->origin = list->data;
    return wh_list_span(list);
}

static wh_status spell_piece(void *state, wh_span piece) {
    struct wh_stage_run *run = state;
    run->spelled.bytes = 0;
    WH_TRY(wh_alphabet_spell(piece, &run->spelled));
    return wh_sink_put(run->next, moved(run->shared, piece, &run->spelled));
}

static wh_status rewrite_spaces(struct wh_stage_run *run, wh_span *piece) {
    static const wh_span plain = {" ", 1};
    const wh_pre_stage *stage = run->stage;
    wh_span space = stage->space.length ? wh_short_span(&stage->space) : plain;
    bool wanted = stage->prefix == WH_PREFIX_ALWAYS ||
                  (stage->prefix == WH_PREFIX_FIRST && piece->data == run->shared->origin);
    bool prefixed =
        wanted && !wh_span_starts_with(*piece, plain) && !wh_span_starts_with(*piece, space);
    if (!prefixed && !stage->space.length) return WH_OK;
    wh_draft_clear(&run->spaced);
    if (prefixed) WH_TRY(wh_list_append(&run->spaced.text, space.data, space.length));
    WH_TRY(wh_draft_replace(&run->spaced, (wh_passage){*piece}, plain, space));
    *piece = moved(run->shared, *piece, &run->spaced.text);
    return WH_OK;
}

static wh_status run_stage(void *state, wh_span piece) {
    struct wh_stage_run *run = state;
    WH_TRY(rewrite_spaces(run, &piece));
    wh_sink sink = run->stage->spell_bytes ? (wh_sink){spell_piece, run} : run->next;
    WH_TRY(wh_split_run(&run->stage->split, &run->shared->matcher, piece, sink));
    run->shared->origin = NULL; /* no later piece is the first, though it may lie where that did */
    return WH_OK;
}

wh_sink wh_pre_run_start(wh_pre_run *run, const wh_pre_tokenizer *chain, wh_sink words) {
    wh_sink next = words;
    for (int i = chain->count - 1; i >= 0; i--) {
        run->stages[i] =
            (struct wh_stage_run){.stage = &chain->stages[i], .shared = run, .next = next};
        next = (wh_sink){run_stage, &run->stages[i]};
    }
    return next;
}

void wh_pre_run_free(wh_pre_run *run) {
    for (int i = 0; i < WH_MAX_PRE_STAGES; i++) {
        wh_draft_free(&run->stages[i].spaced);
        free(run->stages[i].spelled.data);
    }
    wh_matcher_free(&run->matcher);
}
