/* Continues several prompts at once, with one engine: batch MODEL PROMPT... */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <writehead/engine.h>

static void check(wh_status status) {
    if (status == WH_OK) return;
    fprintf(stderr, "%s\n", wh_last_error());
    exit(1);
}

static void submit(wh_engine *engine, const wh_tokenizer *tokenizer, char *prompt) {
    int32_t *ids;
    size_t count;
    check(wh_tokenizer_encode(tokenizer, prompt, strlen(prompt), true, &ids, &count));
    wh_request_desc desc = {
        .prompt = {.tokens = ids, .count = (int)count},
        .max_tokens = 8,
        .sampling = {.temperature = 0.8, .seed = 1},
        .user = prompt,
    };
    wh_request *request; /* it comes back in its events */
    check(wh_engine_submit(engine, &desc, &request));
    free(ids);
}

static void show(const wh_event *event) {
    const char *prompt = (const char *)event->user;
    if (event->kind == WH_EVENT_TOKEN) {
        printf("%s -> %.*s\n", prompt, (int)event->text_bytes, event->text);
    } else if (event->kind == WH_EVENT_END) {
        if (event->status != WH_OK) fprintf(stderr, "%s: %s\n", prompt, event->error);
        wh_request_release(event->request);
    }
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fputs("usage: batch MODEL PROMPT...\n", stderr);
        return 2;
    }
    wh_model *model;
    wh_tokenizer *tokenizer;
    wh_model_desc model_desc = {.name = argv[1]};
    check(wh_model_open(&model_desc, &model));
    check(wh_model_open_tokenizer(model, &tokenizer));
    check(wh_model_load(model, WH_TYPE_DEFAULT, 0));

    wh_engine *engine;
    wh_engine_desc engine_desc = {.model = model, .tokenizer = tokenizer, .kv_bytes = 256 << 20};
    check(wh_engine_create(&engine_desc, &engine));
    for (int i = 2; i < argc; i++) submit(engine, tokenizer, argv[i]);
    while (wh_engine_has_work(engine)) {
        check(wh_engine_step(engine));
        for (wh_event event; wh_engine_next_event(engine, &event);) show(&event);
    }

    wh_engine_destroy(engine);
    wh_tokenizer_destroy(tokenizer);
    wh_model_destroy(model);
    return 0;
}
