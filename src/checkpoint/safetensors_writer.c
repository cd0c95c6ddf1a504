/* Writes a safetensors file. safetensors.c describes the format. */
#include "checkpoint/safetensors.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "formats/formats.h"

enum { ALIGNMENT = 8, PIECE = 1 << 16 };

struct wh_safetensors_writer {
    char path[PATH_MAX];
    int descriptor;
    float piece[PIECE]; /* elements on their way to another type */
};

static wh_status write_at(wh_safetensors_writer *w, int64_t offset, const void *data,
                          size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t written =
            pwrite(w->descriptor, (const char *)data + done, bytes - done, offset + (int64_t)done);
        if (written < 0 && errno != EINTR) return wh_path_fail("write", w->path);
        if (written > 0) done += written;
    }
    return WH_OK;
}

/* Lays the tensor at *end, counted from the header's end, and moves that past it. */
static json_t *describe(wh_new_tensor *tensor, int64_t *end) {
    static const char *const dtypes[] = {[WH_F32] = "F32", [WH_F16] = "F16", [WH_BF16] = "BF16"};
    json_t *shape = json_array();
    int64_t bytes = wh_type_bytes(tensor->type);
    for (int axis = 0; axis < tensor->rank; axis++) {
        bytes *= tensor->shape[axis];
        if (json_array_append_new(shape, json_integer(tensor->shape[axis])) == 0) continue;
        json_decref(shape);
        return NULL;
    }
    tensor->offset = *end;
    *end += bytes;
    return json_pack("{ss so s[II]}", "dtype", dtypes[tensor->type], "shape", shape, "data_offsets",
                     (json_int_t)tensor->offset, (json_int_t)*end);
}

/* NULL without memory. Wide elements come first, so that every tensor is aligned. */
static char *format_header(wh_new_tensor *tensors, int count, int64_t *data_bytes) {
    json_t *header = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    bool good = header != NULL;
    for (int width = 4; width >= 2; width /= 2)
        for (int i = 0; good && i < count; i++)
            if (wh_type_bytes(tensors[i].type) == width)
                good = !json_object_set_new(header, tensors[i].name,
                                            describe(&tensors[i], data_bytes));
    char *text = good ? json_dumps(header, JSON_COMPACT) : NULL;
    json_decref(header);
    return text;
}

static wh_status write_header(wh_safetensors_writer *w, const char *text, int64_t data_bytes,
                              int64_t *data_offset) {
    int64_t length = (int64_t)strlen(text), padded = wh_round_up(length, ALIGNMENT);
    uint64_t prefix = htole64(padded);
    *data_offset = (int64_t)sizeof prefix + padded;
    w->descriptor = open(w->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (w->descriptor < 0) return wh_path_fail("create", w->path);
    errno = posix_fallocate(w->descriptor, 0, *data_offset + data_bytes);
    if (errno != 0)
        return WH_FAIL(WH_IO, "cannot take %lld bytes for %s: %s",
                       (long long)(*data_offset + data_bytes), w->path, strerror(errno));
    WH_TRY(write_at(w, 0, &prefix, sizeof prefix));
    WH_TRY(write_at(w, sizeof prefix, text, length));
    return write_at(w, (int64_t)sizeof prefix + length, "        ", padded - length);
}

wh_status wh_safetensors_writer_create(const char *path, wh_new_tensor *tensors, int count,
                                       wh_safetensors_writer **writer) {
    wh_safetensors_writer *w = wh_calloc(1, sizeof *w, "a file of tensors");
    if (!w) return WH_NO_MEMORY;
    w->descriptor = -1;
    int64_t data_bytes = 0, data_offset = 0;
    char *text = format_header(tensors, count, &data_bytes);
    wh_status status = text ? wh_path_format(w->path, "%s", path)
                            : WH_FAIL(WH_NO_MEMORY, "out of memory for the header of %s", path);
    if (status == WH_OK) status = write_header(w, text, data_bytes, &data_offset);
    free(text);
    for (int i = 0; i < count; i++) tensors[i].offset += data_offset;
    if (status == WH_OK) *writer = w;
    else wh_safetensors_writer_destroy(w);
    return status;
}

void wh_safetensors_writer_destroy(wh_safetensors_writer *writer) {
    if (writer && writer->descriptor >= 0) close(writer->descriptor);
    free(writer);
}

wh_status wh_safetensors_write(wh_safetensors_writer *writer, const wh_new_tensor *tensor,
                               int64_t first, const void *data, wh_type type, int64_t count) {
    int width = wh_type_bytes(tensor->type);
    int64_t offset = tensor->offset + first * width;
    if (type == tensor->type) return write_at(writer, offset, data, count * width);
    for (int64_t done = 0; done < count; done += PIECE) {
        int64_t size = wh_min(PIECE, count - done);
        const char *from = (const char *)data + done * wh_type_bytes(type);
        WH_TRY(wh_convert(writer->piece, tensor->type, from, type, size));
        WH_TRY(write_at(writer, offset + done * width, writer->piece, size * width));
    }
    return WH_OK;
}

wh_status wh_safetensors_writer_finish(wh_safetensors_writer *writer) {
    return fsync(writer->descriptor) == 0 ? WH_OK : wh_path_fail("write", writer->path);
}
