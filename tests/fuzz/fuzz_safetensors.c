/* A document is {"shards": [{"header", "length", "extra"}], "index"}. Unless "length" or "extra"
 * says otherwise, a shard's length and data suit its header. Other input is the file itself. */
#include <stdlib.h>
#include <unistd.h>

#include "checkpoint/safetensors.h"
#include "formats/formats.h"
#include "fuzz.h"
#include "hub/hub.h"

enum { MAX_DATA_BYTES = 1 << 16 };

static const char index_name[] = "model.safetensors.index.json";
static const char *const shard_names[] = {"model.safetensors", "a.safetensors", "b.safetensors"};

static int64_t last_offset(json_t *header) {
    int64_t last = 0;
    const char *name;
    json_t *tensor;
    json_object_foreach(header, name, tensor) {
        json_t *end = json_array_get(json_object_get(tensor, "data_offsets"), 1);
        last = wh_max(last, json_integer_value(end));
    }
    return last;
}

static void write_shard(const char *name, json_t *shard) {
    json_t *header = json_object_get(shard, "header");
    wh_list text = fuzz_text(header), file = {0};
    int64_t length = fuzz_integer(shard, "length", (int64_t)text.bytes);
    CHECK(wh_list_append(&file, &length, sizeof length) == WH_OK &&
          wh_list_append(&file, text.data, text.bytes) == WH_OK);
    scratch_write(name, file.data, file.bytes);
    int64_t data_bytes = wh_min(last_offset(header), MAX_DATA_BYTES) +
                         fuzz_integer(shard, "extra", 0) % MAX_DATA_BYTES;
    CHECK(truncate(name, wh_max(0, (int64_t)file.bytes + data_bytes)) == 0);
    free(text.data);
    free(file.data);
}

static void write_files(wh_span bytes, json_t *document) {
    unlink(index_name);
    for (size_t i = 0; i < WH_COUNT(shard_names); i++) unlink(shard_names[i]);
    json_t *shards = json_object_get(document, "shards"),
           *index = json_object_get(document, "index");
    if (!shards) scratch_write(shard_names[0], bytes.data, bytes.length);
    size_t first = index != NULL;
    for (size_t i = 0; i < json_array_size(shards) && first + i < WH_COUNT(shard_names); i++)
        write_shard(shard_names[first + i], json_array_get(shards, i));
    if (!index) return;
    wh_list text = fuzz_text(index);
    scratch_write(index_name, text.data, text.bytes);
    free(text.data);
}

static void check_tensor(wh_tensor_source *store, const wh_stored_tensor *tensor) {
    size_t bytes = wh_type_bytes(tensor->type);
    for (int axis = 0; axis < tensor->rank; axis++) {
        CHECK(tensor->shape[axis] >= 0);
        bytes *= tensor->shape[axis];
    }
    CHECK(bytes == tensor->bytes);
    char *copy = malloc(bytes + 1);
    CHECK(copy);
    wh_tensor_source_read(store, tensor->data, bytes, copy);
    CHECK(wh_tensor_source_check(store) == WH_OK);
    free(copy);
}

static bool run(wh_span bytes, json_t *document) {
    write_files(bytes, document);
    wh_checkpoint *checkpoint;
    CHECK(wh_checkpoint_open(".", NULL, NULL, &checkpoint) == WH_OK);
    wh_tensor_source *store;
    bool accepted = ACCEPTS(wh_safetensors_open(checkpoint, NULL, &store));
    wh_checkpoint_destroy(checkpoint);
    if (!accepted) return false;
    const char *name;
    json_t *value;
    json_object_foreach(wh_tensor_source_names(store), name, value) {
        wh_stored_tensor tensor;
        if (ACCEPTS(wh_tensor_source_find(store, name, &tensor))) check_tensor(store, &tensor);
    }
    wh_tensor_source_destroy(store);
    return true;
}

const fuzz_target target = {SEEDS, WORDS, 4000, NULL, run};
