/* Keeps a checkpoint's open files, and the table of the tensors in them. */
#include "checkpoint/tensor_source.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"

struct wh_tensor_source {
    char *model;
    json_t *names;             /* a name -> its index in tensors */
    wh_stored_tensor *tensors; /* [room] */
    size_t count, room;
    int file_count;
    wh_input_file files[WH_MAX_SHARDS];
};

wh_status wh_tensor_source_create(const char *model, wh_tensor_source **source) {
    wh_tensor_source *made = wh_calloc(1, sizeof *made, "the table of tensors");
    if (!made) return WH_NO_MEMORY;
    made->names = json_object(); /* if it is NULL, adding a tensor fails */
    wh_status status = wh_text_copy(model, &made->model);
    if (status == WH_OK) *source = made;
    else wh_tensor_source_destroy(made);
    return status;
}

void wh_tensor_source_destroy(wh_tensor_source *source) {
    if (!source) return;
    for (int i = 0; i < source->file_count; i++) wh_file_close(&source->files[i]);
    json_decref(source->names);
    free(source->tensors);
    free(source->model);
    free(source);
}

wh_status wh_tensor_source_add_file(wh_tensor_source *source, const char *path, int *file) {
    if (source->file_count == WH_MAX_SHARDS)
        return WH_FAIL(WH_UNSUPPORTED, "%s has more than %d shards", source->model, WH_MAX_SHARDS);
    *file = source->file_count++;
    WH_TRY(wh_file_open(path, &source->files[*file]));
    if (source->files[*file].bytes >> WH_OFFSET_BITS == 0) return WH_OK;
    return WH_FAIL(WH_UNSUPPORTED, "%s has 2^%d bytes or more", path, WH_OFFSET_BITS);
}

wh_status wh_tensor_source_add(wh_tensor_source *source, const char *name,
                               const wh_stored_tensor *tensor) {
    if (source->count == source->room) {
        size_t room = 2 * source->room + 64;
        wh_stored_tensor *grown = reallocarray(source->tensors, room, sizeof *grown);
        if (!grown) return WH_FAIL(WH_NO_MEMORY, "out of memory for %zu tensors", room);
        source->tensors = grown;
        source->room = room;
    }
    source->tensors[source->count] = *tensor;
    json_t *index = json_integer((json_int_t)source->count++);
    if (json_object_set_new(source->names, name, index) == 0) return WH_OK;
    return WH_FAIL(WH_NO_MEMORY, "out of memory for the table of tensors");
}

json_t *wh_tensor_source_names(const wh_tensor_source *source) { return source->names; }

const wh_stored_tensor *wh_tensor_source_get(const wh_tensor_source *source, const char *name) {
    const json_t *index = json_object_get(source->names, name);
    return index ? &source->tensors[json_integer_value(index)] : NULL;
}

wh_status wh_tensor_source_find(const wh_tensor_source *source, const char *name,
                                wh_stored_tensor *tensor) {
    const wh_stored_tensor *found = wh_tensor_source_get(source, name);
    if (!found) return WH_FAIL(WH_NOT_FOUND, "%s has no tensor %s", source->model, name);
    const char *path = source->files[wh_stored_file(found->data)].path;
    if (!found->type)
        return WH_FAIL(WH_UNSUPPORTED,
                       "%s: tensor %s is %s; use a checkpoint whose weights are F32, F16 or BF16",
                       path, name, found->type_name);
    if (found->rank > WH_MAX_RANK)
        return WH_FAIL(WH_UNSUPPORTED, "%s: tensor %s has %d axes; the limit is %d", path, name,
                       found->rank, WH_MAX_RANK);
    *tensor = *found;
    return WH_OK;
}

typedef struct shape_text {
    char text[WH_MAX_RANK * 24];
} shape_text;

static shape_text format_shape(const int64_t *shape, int rank) {
    shape_text list = {""};
    for (int i = 0; i < rank; i++) {
        size_t used = strlen(list.text);
        snprintf(list.text + used, sizeof list.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    return list;
}

wh_status wh_check_shape(const char *name, const wh_stored_tensor *tensor, const int64_t *shape,
                         int rank, const char *authority) {
    if (tensor->rank == rank && memcmp(tensor->shape, shape, rank * sizeof *shape) == 0)
        return WH_OK;
    return WH_FAIL(WH_CORRUPT, "tensor %s has shape [%s], but %s implies [%s]", name,
                   format_shape(tensor->shape, tensor->rank).text, authority,
                   format_shape(shape, rank).text);
}

void wh_tensor_source_read(wh_tensor_source *source, const void *address, size_t bytes, void *to) {
    wh_file_read(&source->files[wh_stored_file(address)], wh_stored_offset(address), bytes, to);
}

wh_status wh_tensor_source_check(const wh_tensor_source *source) {
    for (int i = 0; i < source->file_count; i++) WH_TRY(wh_file_check(&source->files[i]));
    return WH_OK;
}

wh_input_file *wh_tensor_source_file(wh_tensor_source *source, int file) {
    return file < source->file_count ? &source->files[file] : NULL;
}
