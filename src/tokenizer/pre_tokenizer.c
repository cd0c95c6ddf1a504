/* The pre-tokenizers, each as the settings of one general stage. */
#include <stdlib.h>

#include "checkpoint/config.h"
#include "tokenizer/tokenizer.h"

#define GPT2_PATTERN                                                                               \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

enum { ISOLATED, REMOVED, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, CONTIGUOUS };

/* ---- Loading ---- */

static wh_status parse_behavior(const char *name, int *behavior) {
    return wh_field_choose(
        "the split behavior", name,
        WH_KEYS("Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"),
        behavior);
}

/* pattern may be NULL. */
static wh_status add_stage(wh_pre_tokenizer *chain, wh_pre_stage stage, const char *pattern,
                           bool literal) {
    if (chain->count == WH_MAX_PRE_STAGES)
        return WH_FAIL(WH_UNSUPPORTED, "the pre_tokenizer has more than %d stages",
                       WH_MAX_PRE_STAGES);
    if (pattern) WH_TRY(wh_regex_compile(pattern, literal, &stage.regex));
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
    wh_pre_stage stage = {.prefix = prefix_space ? WH_PREPEND_ALWAYS : WH_PREPEND_NEVER,
                          .spell_bytes = true};
    return add_stage(chain, stage, use_regex ? GPT2_PATTERN : NULL, false);
}

static wh_status load_metaspace(void *chain, json_t *json) {
    wh_metaspace metaspace;
    WH_TRY(wh_metaspace_read(json, &metaspace));
    wh_pre_stage stage = {
        .prefix = metaspace.prefix, .space = metaspace.space, .behavior = MERGED_WITH_NEXT};
    return add_stage(chain, stage, metaspace.split ? metaspace.space.data : NULL, true);
}

static wh_status load_split(void *chain, json_t *json) {
    const char *regex = NULL, *string = NULL, *behavior;
    int invert;
    WH_TRY(wh_fields_read(json, "Split", "{s:{s?s, s?s}, s:s, s:b}", "pattern", "Regex", &regex,
                          "String", &string, "behavior", &behavior, "invert", &invert));
    if (!regex == !string)
        return WH_FAIL(WH_CORRUPT, "Split: the pattern must be one Regex or one String");
    wh_pre_stage stage = {.invert = invert};
    WH_TRY(parse_behavior(behavior, &stage.behavior));
    return add_stage(chain, stage, regex ? regex : string, !regex);
}

static wh_status load_digits(void *chain, json_t *json) {
    int individual;
    WH_TRY(wh_fields_read(json, "Digits", "{s:b}", "individual_digits", &individual));
    wh_pre_stage stage = {.behavior = individual ? ISOLATED : CONTIGUOUS};
    return add_stage(chain, stage, wh_digit_pattern, false);
}

static wh_status load_punctuation(void *chain, json_t *json) {
    const char *behavior = "Isolated";
    WH_TRY(wh_fields_read(json, "Punctuation", "{s?s}", "behavior", &behavior));
    wh_pre_stage stage = {0};
    WH_TRY(parse_behavior(behavior, &stage.behavior));
    return add_stage(chain, stage, wh_punctuation_pattern, false);
}

wh_status wh_pre_tokenizer_load(wh_pre_tokenizer *chain, json_t *file) {
    static const wh_stage_type types[] = {
        {"ByteLevel", load_byte_level}, {"Metaspace", load_metaspace},     {"Split", load_split},
        {"Digits", load_digits},        {"Punctuation", load_punctuation}, {0},
    };
    return wh_component_load(file, "pre_tokenizer", "pretokenizers", types, chain);
}

/* ---- Splitting ----
 *
 * Matches and the gaps between them alternate. The behavior says which neighbours form a piece. */

typedef struct splitter {
    const wh_pre_stage *stage;
    wh_span text;
    wh_sink sink;
    size_t start, end; /* of the piece that is still open */
    bool ends_in_delimiter;
} splitter;

static bool joins(int behavior, bool left_is_delimiter, bool right_is_delimiter) {
    switch (behavior) {
    case MERGED_WITH_PREVIOUS: return !left_is_delimiter && right_is_delimiter;
    case MERGED_WITH_NEXT: return left_is_delimiter && !right_is_delimiter;
    case CONTIGUOUS: return left_is_delimiter == right_is_delimiter;
    default: return false;
    }
}

static wh_status close_piece(splitter *s) {
    wh_span piece = wh_span_slice(s->text, s->start, s->end);
    s->start = s->end;
    if (s->stage->behavior == REMOVED && s->ends_in_delimiter) return WH_OK;
    return wh_sink_put(s->sink, piece);
}

static wh_status add_segment(splitter *s, size_t end, bool is_match) {
    bool is_delimiter = is_match != s->stage->invert;
    if (!joins(s->stage->behavior, s->ends_in_delimiter, is_delimiter)) WH_TRY(close_piece(s));
    s->end = end;
    s->ends_in_delimiter = is_delimiter;
    return WH_OK;
}

/* The sink may use the matcher too. */
static wh_status split(const wh_pre_stage *stage, wh_matcher *matcher, wh_span text, wh_sink sink) {
    if (!stage->regex) return wh_sink_put(sink, text);
    splitter s = {.stage = stage, .text = text, .sink = sink};
    bool any_match = false;
    for (size_t from = 0; s.end < text.length;) {
        wh_match match;
        WH_TRY(wh_regex_find(stage->regex, matcher, text, from, &match));
        if (!match.found) {
            WH_TRY(add_segment(&s, text.length, false));
        } else if (any_match && match.end == s.end) {
            wh_utf8_next(text, &from); /* an empty match that touches the last one does not count */
        } else {
            if (match.start > s.end) WH_TRY(add_segment(&s, match.start, false));
            WH_TRY(add_segment(&s, match.end, true));
            any_match = true;
            from = match.end;
        }
    }
    return close_piece(&s);
}

/* ---- Running the stages ---- */

/* Returns the piece's rewritten copy in `list`, and keeps shared->origin pointing at the start. */
static wh_span moved(wh_pre_state *shared, wh_span piece, const wh_list *list) {
    if (piece.data == shared->origin) shared->origin = list->data;
    return wh_list_span(list);
}

static wh_status spell_piece(void *state, wh_span piece) {
    struct wh_pre_stage_state *run = state;
    run->spelled.bytes = 0;
    WH_TRY(wh_byte_level_encode(piece, &run->spelled));
    return wh_sink_put(run->next, moved(run->shared, piece, &run->spelled));
}

static wh_status rewrite_spaces(struct wh_pre_stage_state *run, wh_span *piece) {
    static const wh_span plain = {" ", 1};
    const wh_pre_stage *stage = run->stage;
    wh_span space = stage->space.length ? wh_short_span(&stage->space) : plain;
    bool wanted = stage->prefix == WH_PREPEND_ALWAYS ||
                  (stage->prefix == WH_PREPEND_FIRST && piece->data == run->shared->origin);
    bool prefixed =
        wanted && !wh_span_starts_with(*piece, plain) && !wh_span_starts_with(*piece, space);
    if (!prefixed && !stage->space.length) return WH_OK;
    wh_marked_clear(&run->spaced);
    if (prefixed) WH_TRY(wh_list_append(&run->spaced.text, space.data, space.length));
    WH_TRY(wh_marked_replace(&run->spaced, (wh_marked_text){*piece}, plain, space));
    *piece = moved(run->shared, *piece, &run->spaced.text);
    return WH_OK;
}

static wh_status run_stage(void *state, wh_span piece) {
    struct wh_pre_stage_state *run = state;
    WH_TRY(rewrite_spaces(run, &piece));
    wh_sink sink = run->stage->spell_bytes ? (wh_sink){spell_piece, run} : run->next;
    WH_TRY(split(run->stage, &run->shared->matcher, piece, sink));
    run->shared->origin = NULL; /* no later piece is the first, though it may lie where that did */
    return WH_OK;
}

wh_sink wh_pre_state_start(wh_pre_state *run, const wh_pre_tokenizer *chain, wh_sink words) {
    wh_sink next = words;
    for (int i = chain->count - 1; i >= 0; i--) {
        run->stages[i] =
            (struct wh_pre_stage_state){.stage = &chain->stages[i], .shared = run, .next = next};
        next = (wh_sink){run_stage, &run->stages[i]};
    }
    return next;
}

void wh_pre_state_free(wh_pre_state *run) {
    for (int i = 0; i < WH_MAX_PRE_STAGES; i++) {
        wh_marked_free(&run->stages[i].spaced);
        free(run->stages[i].spelled.data);
    }
    wh_matcher_free(&run->matcher);
}
