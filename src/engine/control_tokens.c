/* Tells control tokens from the special tokens that a client needs to parse an answer. Tokenizers
 * do not mark the difference, so it goes by the spelling. */
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "engine/answer_text.h"

/* Parts of think and tool tags, in any case. */
static const char *const tag_words[] = {
    "think",    /* <think>, [THINK], <|START_THINKING|> */
    "thought",  /* <thought>, <|begin_of_thought|> */
    "reason",   /* <reasoning> */
    "channel",  /* Gemma's <|channel> and <channel|> */
    "<|inner_", /* Apertus's <|inner_prefix|> */
    "tool",     /* <tool_call>, [TOOL_CALLS], <｜tool▁sep｜> */
    "call",     /* [CALL_ID], <|call|> */
    "function", /* <|function_call|> */
    "action",   /* <|START_ACTION|>, <|action_start|> */
    "python",   /* Llama's <|python_tag|> */
    "[args]",   /* Mistral's */
    "arg_",     /* GLM's <arg_key> and <arg_value> */
    "<|\"|>",   /* Gemma's quote around an argument */
    "<escape>", /* FunctionGemma's */
    "DSML",     /* DeepSeek's */
};

/* In gpt-oss's format these frame the reasoning and the calls. Elsewhere they only end a turn. */
static const char *const harmony_tags[] = {"<|start|>", "<|message|>", "<|constrain|>", "<|end|>"};

static bool has_harmony_channels(const wh_tokenizer *tokenizer) {
    static const char tag[] = "<|channel|>";
    int32_t *ids;
    size_t count;
    if (wh_tokenizer_encode(tokenizer, tag, strlen(tag), false, &ids, &count) != WH_OK)
        return false;
    free(ids);
    return count == 1;
}

bool wh_is_control_token(const wh_tokenizer *tokenizer, int32_t id) {
    if (!wh_tokenizer_is_special(tokenizer, id)) return false;
    size_t length;
    const char *spelling = wh_tokenizer_bytes(tokenizer, id, &length); /* a NUL follows it */
    for (size_t i = 0; i < WH_COUNT(tag_words); i++)
        if (strcasestr(spelling, tag_words[i])) return false;
    for (size_t i = 0; i < WH_COUNT(harmony_tags); i++)
        if (strcmp(spelling, harmony_tags[i]) == 0) return !has_harmony_channels(tokenizer);
    return true;
}
