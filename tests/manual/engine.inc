/* What the examples under "Engine" in docs/library.md take as given. */
wh_model *model;
wh_tokenizer *tokenizer;
wh_model_open(&(wh_model_desc){.name = argv[1]}, &model);
wh_model_open_tokenizer(model, &tokenizer);
wh_model_load(model, WH_TYPE_DEFAULT, 0);
int32_t ids[] = {1, 2, 3}, count = 3;
