/* Counts the parts of a JSON text or of a request, each at its price in bytes. */
#include "server/footprint.h"

#include "base/sizes.h"

enum { OBJECT = 224, LIST = 176, ITEM = 48, KEY = 64, STRING = 48 }; /* of a JSON tree */
enum { CHOICE = 1024, TOKEN = 5, PENALISED_TOKEN = 32 };             /* in the engine */

size_t footprint_of_json(wh_span text) {
    static const uint8_t prices[256] = {
        ['{'] = OBJECT, ['['] = LIST, [','] = ITEM, [':'] = KEY, ['"'] = STRING};
    size_t bytes = 2 * text.length; /* the strings' letters, and the parser's copy of the latest */
    bool in_string = false;
    for (size_t i = 0; i < text.length; i++) {
        uint8_t c = text.data[i];
        if (!in_string) bytes += prices[c];
        if (c == '"') in_string = !in_string;
        else if (c == '\\') i++;
    }
    return bytes;
}

static bool repeats_are_penalised(const request *r) {
    double penalty = r->common.sampling.repetition_penalty;
    return penalty != 0 && penalty != 1;
}

size_t footprint_of_request(const request *r) {
    const wh_request_desc *desc = &r->common;
    size_t settings = desc->prompt.salt_bytes + desc->sampling.bias_count * sizeof(wh_logit_bias);
    size_t longest_stop = 0; /* a choice holds back as much text, in up to three lists */
    for (int i = 0; i < desc->stop_string_count; i++) {
        size_t length = strlen(desc->stop_strings[i]);
        settings += length;
        if (length > longest_stop) longest_stop = length;
    }
    size_t bytes = settings, choices = desc->prompt_only ? 1 : desc->choices;
    for (const prompt *p = r->prompts; p < r->prompts + r->prompt_count; p++) {
        size_t counted = repeats_are_penalised(r) ? p->distinct : 0;
        bytes += p->text.capacity + 2 * p->count * sizeof *p->ids + settings;
        bytes +=
            choices * (CHOICE + 3 * longest_stop + p->count * TOKEN + counted * PENALISED_TOKEN);
    }
    return bytes;
}

size_t footprint_of_token(const request *r) {
    const wh_sampling *s = &r->common.sampling;
    bool counted = repeats_are_penalised(r) || s->presence_penalty || s->frequency_penalty;
    return TOKEN + (counted ? PENALISED_TOKEN : 0);
}
