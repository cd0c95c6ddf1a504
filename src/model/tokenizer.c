/* Opens a checkpoint's tokenizer. */
#include <stdio.h>

#include "model/model.h"

wh_status wh_model_open_tokenizer(wh_model *model, wh_tokenizer **tokenizer) {
    WH_REQUIRE(model);
    const char *path, *name = wh_checkpoint_name(model->checkpoint);
    wh_status status = wh_checkpoint_file(model->checkpoint, "tokenizer.json", &path);
    if (status == WH_OK) return wh_tokenizer_open(path, tokenizer);
    if (status != WH_NOT_FOUND) return status;
    char absence[1024];
    snprintf(absence, sizeof absence, "%s", wh_last_error());
    if (wh_checkpoint_file(model->checkpoint, "tokenizer.model", &path) != WH_OK)
        return WH_FAIL(WH_NOT_FOUND, "%s", absence);
    return WH_FAIL(
        WH_UNSUPPORTED,
        "%s has SentencePiece's tokenizer.model but no tokenizer.json; write one into a "
        "local copy of the model with `python examples/convert_tokenizer.py FOLDER`, from "
        "writehead's source",
        name);
}
