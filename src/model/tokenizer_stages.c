/* Applies the keys of tokenizer_config.json that change a tokenizer.json's stages. */
#include <stdlib.h>
#include <string.h>

#include "model/tokenizer_config.h"

#define SPACE "\u2581" /* SentencePiece's */

/* Takes the value, where NULL stands for a lack of memory. */
static wh_status set(json_t *object, const char *key, json_t *value) {
    if (json_object_set_new(object, key, value) == 0) return WH_OK;
    return WH_FAIL(WH_NO_MEMORY, "out of memory for the tokenizer's %s", key);
}

static bool is_text(const json_t *value, const char *text) {
    return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

/* The pre-tokenizer's ByteLevel stage, or NULL. */
static json_t *find_byte_level(json_t *settings) {
    json_t *stage = json_object_get(settings, "pre_tokenizer");
    json_t *stages = json_object_get(stage, "pretokenizers");
    for (size_t i = 0; stage; stage = json_array_get(stages, i++))
        if (is_text(json_object_get(stage, "type"), "ByteLevel")) break;
    return stage;
}

bool wh_tokenizer_class_fits(const wh_tokenizer_class *class, json_t *settings) {
    return class->prefixed_stage != WH_METASPACE || !find_byte_level(settings);
}

/* ---- add_prefix_space and legacy ---- */

static wh_status prefix_byte_level(const wh_tokenizer_config *config, json_t *settings) {
    json_t *stage = find_byte_level(settings);
    bool had = json_is_true(json_object_get(stage, "add_prefix_space")), wanted = had;
    WH_TRY(wh_config_bool(&config->file, "add_prefix_space", &wanted));
    if (!stage || wanted == had) return WH_OK;
    if (config->class->prefixed_stage == WH_LAST_BYTE_LEVEL)
        return set(stage, "add_prefix_space", json_boolean(wanted));
    return set(settings, "pre_tokenizer",
               json_pack("{ss sb}", "type", "ByteLevel", "add_prefix_space", wanted));
}

/* LlamaTokenizer puts a space before the text, and with `legacy` after each added token too. */
static wh_status prefix_metaspace(const wh_tokenizer_config *config, json_t *settings) {
    const wh_config *file = &config->file;
    if (!wh_config_get(file, "add_prefix_space") && !wh_config_get(file, "legacy")) return WH_OK;
    bool prefix = true, legacy = false;
    WH_TRY(wh_config_bool(file, "add_prefix_space", &prefix));
    if (strcmp(config->class->name, "LlamaTokenizer") == 0)
        WH_TRY(wh_config_bool(file, "legacy", &legacy));
    const char *scheme = !prefix ? "never" : legacy ? "always" : "first";
    WH_TRY(set(settings, "normalizer", json_null()));
    WH_TRY(set(settings, "pre_tokenizer",
               json_pack("{ss ss ss sb}", "type", "Metaspace", "replacement", SPACE,
                         "prepend_scheme", scheme, "split", false)));
    /* clang-format off */
    return set(settings, "decoder", json_pack("{ss s[{ss s{ss} ss} {ss} {ss} {ss ss si si}]}",
        "type", "Sequence", "decoders",
        "type", "Replace", "pattern", "String", SPACE, "content", " ",
        "type", "ByteFallback",
        "type", "Fuse",
        "type", "Strip", "content", " ", "start", prefix, "stop", 0));
    /* clang-format on */
}

/* ---- fix_mistral_regex ---- */

/* The pattern of Mistral's own Tekken tokenizer, which some tokenizer.json files got wrong. */
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
static const char tekken_pattern[] =
    LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER
               "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

/* transformers heeds the key only in a Tekken-sized Mistral tokenizer from before its version 5. */
static bool may_have_wrong_pattern(const wh_config *model_config, size_t tokens) {
    const char *version = json_string_value(wh_config_get(model_config, "transformers_version"));
    return tokens > 100000 && (!version || strtol(version, NULL, 10) < 5) &&
           is_text(wh_config_get(model_config, "model_type"), "mistral");
}

static wh_status fix_pattern(const wh_config *file, json_t *settings) {
    json_t *stages = json_object_get(json_object_get(settings, "pre_tokenizer"), "pretokenizers");
    json_t *split = json_array_get(stages, 0);
    if (!is_text(json_object_get(split, "type"), "Split"))
        return wh_config_refuse(file, WH_UNSUPPORTED, "fix_mistral_regex",
                                "it needs a pre_tokenizer that is a Sequence with a Split first");
    WH_TRY(set(split, "behavior", json_string("Isolated")));
    WH_TRY(set(split, "invert", json_false()));
    return set(split, "pattern", json_pack("{ss}", "Regex", tekken_pattern));
}

/* ---- All keys ---- */

static wh_status refuse_unimplemented(const wh_config *file) {
    static const char clean_up[] =
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    if (json_array_size(wh_config_get(file, "fast_tokenizer_files")))
        return wh_config_refuse(file, WH_UNSUPPORTED, "fast_tokenizer_files",
                                "save the newest of them as tokenizer.json, and remove the key");
    if (json_is_true(wh_config_get(file, "clean_up_tokenization_spaces")) &&
        json_is_true(wh_config_get(file, clean_up)))
        return wh_config_refuse(file, WH_UNSUPPORTED, clean_up, "it is not supported; remove it");
    return WH_OK;
}

wh_status wh_amend_stages(const wh_tokenizer_config *config, const wh_config *model_config,
                          size_t tokens, json_t *settings) {
    const wh_config *file = &config->file;
    WH_TRY(refuse_unimplemented(file));
    if (config->class->prefixed_stage && wh_tokenizer_class_fits(config->class, settings))
        WH_TRY(config->class->prefixed_stage == WH_METASPACE ? prefix_metaspace(config, settings)
                                                             : prefix_byte_level(config, settings));
    bool fix = false;
    WH_TRY(wh_config_bool(file, "fix_mistral_regex", &fix));
    return fix && may_have_wrong_pattern(model_config, tokens) ? fix_pattern(file, settings)
                                                               : WH_OK;
}
