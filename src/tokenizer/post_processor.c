/* Reads the post-processor's template for a single text. */
#include "tokenizer/tokenizer.h"

enum { MAX_TEMPLATE_IDS = 1 << 16 }; /* on each side */

static wh_status add_special(wh_list *side, const json_t *special_tokens, const char *name) {
    const json_t *ids = json_object_get(json_object_get(special_tokens, name), "ids");
    if (!json_is_array(ids))
        return WH_FAIL(WH_CORRUPT, "TemplateProcessing: special_tokens has no ids for %s", name);
    if (side->bytes / sizeof(int32_t) + json_array_size(ids) > MAX_TEMPLATE_IDS)
        return WH_FAIL(WH_UNSUPPORTED, "TemplateProcessing adds more than %d ids",
                       MAX_TEMPLATE_IDS);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int32_t id = wh_id_from_json(json_array_get(ids, i));
        if (id == WH_NO_ID)
            return WH_FAIL(WH_CORRUPT,
                           "TemplateProcessing: the ids of %s must be integers from 0 to %d", name,
                           WH_MAX_ID);
        WH_TRY(wh_list_append(side, &id, sizeof id));
    }
    return WH_OK;
}

static wh_status load_template(void *owner, json_t *json) {
    wh_post_processor *processor = owner;
    if (processor->has_template)
        return WH_FAIL(WH_UNSUPPORTED, "a second TemplateProcessing is not supported");
    processor->has_template = true;
    json_t *pieces, *special_tokens;
    WH_TRY(wh_fields_read(json, "TemplateProcessing", "{s:o, s:o}", "single", &pieces,
                          "special_tokens", &special_tokens));
    int texts = 0;
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        const char *special = NULL, *sequence = "";
        WH_TRY(wh_fields_read(json_array_get(pieces, i), "a piece of TemplateProcessing",
                              "{s?{s:s}, s?{s:s}}", "SpecialToken", "id", &special, "Sequence",
                              "id", &sequence));
        if (special)
            WH_TRY(add_special(texts ? &processor->after : &processor->before, special_tokens,
                               special));
        else if (strcmp(sequence, "A") == 0) texts++;
        else
            return WH_FAIL(
                WH_CORRUPT,
                "TemplateProcessing: single[%zu] must be a SpecialToken or the Sequence A", i);
    }
    if (texts == 1) return WH_OK;
    return WH_FAIL(WH_UNSUPPORTED,
                   "TemplateProcessing: single holds the text %d times; it must hold it once",
                   texts);
}

wh_status wh_post_processor_load(wh_post_processor *processor, json_t *file) {
    static const wh_stage_type types[] = {
        {"ByteLevel", NULL}, {"TemplateProcessing", load_template}, {0}};
    return wh_component_load(file, "post_processor", "processors", types, processor);
}

wh_status wh_post_processor_add_bos(wh_post_processor *processor, int32_t bos) {
    wh_list *before = &processor->before;
    WH_TRY(wh_list_reserve(before, sizeof bos));
    int32_t *ids = before->data;
    if (!before->bytes || ids[0] != bos) {
        memmove(ids + 1, ids, before->bytes);
        ids[0] = bos;
        before->bytes += sizeof bos;
    }
    processor->single_bos = before->bytes == sizeof bos;
    return WH_OK;
}
