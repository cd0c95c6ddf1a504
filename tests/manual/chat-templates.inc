/* What the example of docs/chat-templates.md takes as given. */
wh_model *model;
wh_tokenizer *tokenizer;
wh_model_open(&(wh_model_desc){.name = argv[1]}, &model);
wh_model_open_tokenizer(model, &tokenizer);
