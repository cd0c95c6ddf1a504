/* Text is a row of segments, matches and gaps; the behavior says which neighbours form a piece. */
#include "tokenizer/split.h"

#include <string.h>

#include "base/sizes.h"
#include "tokenizer/text.h"

wh_status wh_behavior_parse(const char *name, wh_behavior *behavior) {
    static const char *const names[] = {
        [WH_ISOLATED] = "Isolated",
        [WH_REMOVED] = "Removed",
        [WH_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
        [WH_MERGED_WITH_NEXT] = "MergedWithNext",
        [WH_CONTIGUOUS] = "Contiguous",
    };
    for (size_t i = 0; i < WH_COUNT(names); i++) {
        if (strcmp(name, names[i]) != 0) continue;
        *behavior = (wh_behavior)i;
        return WH_OK;
    }
    return WH_FAIL(WH_UNSUPPORTED, "the split behavior %s is not supported", name);
}

typedef struct splitter {
    const wh_split *split;
    wh_span text;
    wh_sink sink;
    size_t start, end; /* of the piece that is still open */
    bool ends_in_delimiter;
} splitter;

static bool joins(wh_behavior behavior, bool left_is_delimiter, bool right_is_delimiter) {
    switch (behavior) {
    case WH_MERGED_WITH_PREVIOUS: return !left_is_delimiter && right_is_delimiter;
    case WH_MERGED_WITH_NEXT: return left_is_delimiter && !right_is_delimiter;
    case WH_CONTIGUOUS: return left_is_delimiter == right_is_delimiter;
    default: return false;
    }
}

static wh_status close_piece(splitter *s) {
    wh_span piece = wh_span_slice(s->text, s->start, s->end);
    s->start = s->end;
    if (s->split->behavior == WH_REMOVED && s->ends_in_delimiter) return WH_OK;
    return wh_sink_put(s->sink, piece);
}

static wh_status add_segment(splitter *s, size_t end, bool is_match) {
    bool is_delimiter = is_match != s->split->invert;
    if (!joins(s->split->behavior, s->ends_in_delimiter, is_delimiter)) WH_TRY(close_piece(s));
    s->end = end;
    s->ends_in_delimiter = is_delimiter;
    return WH_OK;
}

wh_status wh_split_run(const wh_split *split, wh_matcher *matcher, wh_span text, wh_sink sink) {
    if (!split->regex) return wh_sink_put(sink, text);
    splitter s = {.split = split, .text = text, .sink = sink};
    bool any_match = false;
    for (size_t from = 0; s.end < text.length;) {
        wh_match match;
        WH_TRY(wh_regex_find(split->regex, matcher, text, from, &match));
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
