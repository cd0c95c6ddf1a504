/* Safetensors files, whole and broken. JSON here is written with ' for ". */
#include "scratch_folder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/sizes.h"
#include "checkpoint/safetensors.h"
#include "hub/hub.h"

#define WEIGHTS "model.safetensors"
#define INDEX "model.safetensors.index.json"
#define TENSOR(name, dtype, shape, offsets)                                                        \
    "'" name "':{'dtype':'" dtype "','shape':[" shape "],'data_offsets':[" offsets "]}"
#define ONE_FLOAT(name) "{" TENSOR(name, "F32", "1", "0,4") "}"

enum { FILE_BYTES = 1024 };
static const float VALUES[] = {1.5f, -2, 3, 4, 5, 6, 7, 8};

static size_t requote(char *to, const char *text) {
    size_t length = 0;
    for (; text[length]; length++) to[length] = text[length] == '\'' ? '"' : text[length];
    return length;
}

/* The data is the first data_bytes of VALUES. */
static size_t compose(char file[FILE_BYTES], const char *header, size_t data_bytes) {
    uint64_t length = requote(file + 8, header);
    for (int i = 0; i < 8; i++) file[i] = (char)(length >> 8 * i);
    memcpy(file + 8 + length, VALUES, data_bytes);
    return 8 + length + data_bytes;
}

static size_t write_weights(const char *path, const char *header, size_t data_bytes) {
    char file[FILE_BYTES];
    size_t bytes = compose(file, header, data_bytes);
    scratch_write(path, file, bytes);
    return bytes;
}

static void write_index(const char *text) {
    char file[FILE_BYTES];
    scratch_write(INDEX, file, requote(file, text));
}

static wh_status open_store(wh_tensor_source **store) {
    wh_checkpoint *checkpoint = NULL;
    assert_int_equal(wh_checkpoint_open(".", NULL, NULL, &checkpoint), WH_OK);
    wh_status status = wh_safetensors_open(checkpoint, NULL, store);
    wh_checkpoint_destroy(checkpoint);
    return status;
}

static wh_tensor_source *valid_store(void) {
    wh_tensor_source *store = NULL;
    assert_int_equal(open_store(&store), WH_OK);
    return store;
}

static void assert_store_refused(wh_status status, const char *file, const char *words) {
    wh_tensor_source *store = NULL;
    assert_refused(open_store(&store), status, words);
    assert_message_has(file);
    assert_null(store);
}

static wh_stored_tensor find(const wh_tensor_source *store, const char *name) {
    wh_stored_tensor tensor = {0};
    assert_int_equal(wh_tensor_source_find(store, name, &tensor), WH_OK);
    return tensor;
}

static void assert_holds(wh_tensor_source *store, wh_stored_tensor tensor, const float *values) {
    char bytes[sizeof VALUES];
    wh_tensor_source_read(store, tensor.data, tensor.bytes, bytes);
    assert_int_equal(wh_tensor_source_check(store), WH_OK);
    assert_memory_equal(bytes, values, tensor.bytes);
}

static void tensors_keep_their_type_shape_and_bytes(void **state) {
    (void)state;
    write_weights(WEIGHTS,
                  "{'__metadata__':{'format':'pt'},"
                  "'scalar':{'dtype':'F16','shape':[],'data_offsets':[30,32]},"
                  "'matrix':{'dtype':'F32','shape':[2,3],'data_offsets':[0,24]},"
                  "'empty':{'dtype':'F32','shape':[0,5],'data_offsets':[0,0]},"
                  "'row':{'dtype':'BF16','shape':[3],'data_offsets':[24,30]}}",
                  32);
    wh_tensor_source *store = valid_store();
    wh_stored_tensor matrix = find(store, "matrix"), row = find(store, "row");
    assert_true(matrix.type == WH_F32 && matrix.rank == 2 && matrix.bytes == 24);
    assert_true(matrix.shape[0] == 2 && matrix.shape[1] == 3);
    assert_holds(store, matrix, VALUES);
    assert_true(row.type == WH_BF16 && row.rank == 1 && row.shape[0] == 3);
    assert_holds(store, row, VALUES + 6);
    assert_true(find(store, "scalar").type == WH_F16 && find(store, "scalar").rank == 0);
    assert_int_equal(find(store, "empty").bytes, 0);
    assert_false(wh_tensor_source_get(store, "__metadata__"));
    assert_refused(wh_tensor_source_find(store, "bias", &row), WH_NOT_FOUND, "no tensor bias");
    wh_tensor_source_destroy(store);
}

static void a_header_may_have_any_length(void **state) {
    (void)state;
    for (int spaces = 0; spaces < 8; spaces++) {
        char header[FILE_BYTES];
        snprintf(header, sizeof header, "%s%*s", ONE_FLOAT("a"), spaces, "");
        write_weights(WEIGHTS, header, 4);
        wh_tensor_source *store = valid_store();
        assert_holds(store, find(store, "a"), VALUES);
        wh_tensor_source_destroy(store);
    }
}

static void an_unusable_tensor_is_refused_only_when_asked_for(void **state) {
    (void)state;
    write_weights(WEIGHTS,
                  "{'mask':{'dtype':'BOOL','shape':[4],'data_offsets':[0,4]},"
                  "'deep':{'dtype':'F32','shape':[1,1,1,1,1,1,1,1,1],'data_offsets':[4,8]}}",
                  8);
    wh_tensor_source *store = valid_store();
    wh_stored_tensor tensor;
    assert_true(wh_tensor_source_get(store, "mask"));
    assert_refused(wh_tensor_source_find(store, "mask", &tensor), WH_UNSUPPORTED, "mask is BOOL");
    assert_refused(wh_tensor_source_find(store, "deep", &tensor), WH_UNSUPPORTED, "9 axes");
    wh_tensor_source_destroy(store);
}

static void a_file_cut_at_any_byte_is_refused(void **state) {
    (void)state;
    for (size_t bytes = write_weights(WEIGHTS, ONE_FLOAT("a"), 4); bytes-- > 0;) {
        assert_int_equal(truncate(WEIGHTS, bytes), 0);
        assert_store_refused(WH_CORRUPT, WEIGHTS, bytes ? "cut short" : "empty");
        assert_message_has("download it again");
    }
}

static void another_kind_of_file_is_named(void **state) {
    (void)state;
    scratch_write_text(WEIGHTS, LFS_POINTER);
    assert_store_refused(WH_CORRUPT, WEIGHTS, "git lfs pull");
    scratch_write_text(WEIGHTS, "<!DOCTYPE html><title>Sign in</title>");
    assert_store_refused(WH_CORRUPT, WEIGHTS, "not a safetensors file");
    scratch_write_text(WEIGHTS, "\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF{}");
    assert_store_refused(WH_CORRUPT, WEIGHTS, "the limit is 32 MiB");
}

static void a_header_that_misdescribes_the_data_is_refused(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"{'a':", "broken header"},
        {"{'a':7}", "needs a dtype"},
        {"{" TENSOR("a", "F32", "2", "0") "}", "data_offsets"},
        {"{" TENSOR("a", "F32", "2", "0,8,8") "}", "data_offsets"},
        {"{" TENSOR("a", "F32", "2", "8,0") "}", "data_offsets"},
        {"{" TENSOR("a", "F32", "2", "-8,0") "}", "data_offsets"},
        {"{" TENSOR("a", "F32", "-1,-2", "0,8") "}", "impossible shape"},
        {"{" TENSOR("a", "F32", "2.0", "0,8") "}", "impossible shape"},
        {"{" TENSOR("a", "F32", "4294967296,4294967296,0", "0,0") "}", "impossible shape"},
        {"{" TENSOR("a", "F32", "4611686018427387906", "0,8") "}", "has 8 bytes"},
        {"{" TENSOR("a", "F32", "3", "0,8") "}", "8 bytes for 3 elements"},
        {"{" TENSOR("a", "U8", "8", "0,9223372036854775807") "}", "cut short"},
        {"{" TENSOR("a", "F32", "1", "4,8") "}", "where 0 is due"},
        {"{" TENSOR("a", "F32", "2", "0,8") "," TENSOR("b", "F32", "1", "4,8") "}", "8 is due"},
        {"{" TENSOR("a", "F32", "2", "0,8") "," TENSOR("a", "F16", "4", "0,8") "}", "duplicate"},
        {ONE_FLOAT("a"), "too long"},
    };
    for (size_t i = 0; i < WH_COUNT(cases); i++) {
        write_weights(WEIGHTS, cases[i][0], 8);
        assert_store_refused(WH_CORRUPT, WEIGHTS, cases[i][1]);
    }
}

static void a_changed_byte_never_gives_a_tensor_outside_the_data(void **state) {
    (void)state;
    char file[FILE_BYTES];
    size_t bytes = compose(file, "{" TENSOR("a", "F32", "2,4", "0,32") "}", 32);
    for (size_t at = 0; at < bytes - 32; at++) {
        char original = file[at];
        for (const char *change = "\x01\xFF-019 ,\"]}"; *change; change++) {
            file[at] = *change;
            scratch_write(WEIGHTS, file, bytes);
            wh_tensor_source *store = NULL;
            wh_stored_tensor tensor;
            if (open_store(&store) == WH_OK &&
                wh_tensor_source_find(store, "a", &tensor) == WH_OK) {
                assert_int_equal(tensor.bytes, 32);
                assert_holds(store, tensor, VALUES);
            }
            wh_tensor_source_destroy(store);
        }
        file[at] = original;
    }
}

static void the_index_chooses_between_shards(void **state) {
    (void)state;
    write_weights("1", "{" TENSOR("a", "F32", "1", "0,4") "," TENSOR("b", "F32", "1", "4,8") "}",
                  8);
    write_weights("2", "{" TENSOR("b", "F32", "1", "0,4") "," TENSOR("a", "F32", "1", "4,8") "}",
                  8);
    write_index("{'weight_map':{'a':'1','b':'2'}}");
    wh_tensor_source *store = valid_store();
    assert_holds(store, find(store, "a"), VALUES);
    assert_holds(store, find(store, "b"), VALUES);
    wh_tensor_source_destroy(store);
}

static void a_broken_index_gets_its_cause(void **state) {
    (void)state;
    write_weights("1", ONE_FLOAT("a"), 4);
    write_index("{'weight_map':{'a':'1','b':'2'}}");
    assert_store_refused(WH_NOT_FOUND, INDEX, "shard is missing: the folder . has no 2");
    write_index("{'weight_map':{'a':'1','b':'1'}}");
    assert_store_refused(WH_CORRUPT, INDEX, "b is not in 1");
    write_index("{'weight_map':{'a':'../1'}}");
    assert_store_refused(WH_INVALID, INDEX, "own folder");
    write_index("{'weight_map':{'a':1}}");
    assert_store_refused(WH_CORRUPT, INDEX, "no file name");
    write_index("{'weight_map':[]}");
    assert_store_refused(WH_CORRUPT, INDEX, "weight_map");
}

static void a_folder_without_safetensors_says_what_it_needs(void **state) {
    (void)state;
    assert_store_refused(WH_NOT_FOUND, WEIGHTS, "Weights are read from");
    scratch_write_text("pytorch_model.bin", "PK");
    assert_store_refused(WH_UNSUPPORTED, "pytorch_model.bin", "save_pretrained");
}

static void a_file_cut_after_it_was_opened_gives_zeros_and_an_error(void **state) {
    (void)state;
    size_t bytes = write_weights(WEIGHTS, "{" TENSOR("a", "F32", "2", "0,8") "}", 8);
    wh_tensor_source *store = valid_store();
    assert_int_equal(truncate(WEIGHTS, bytes - 1), 0);
    float values[] = {1, 1};
    wh_tensor_source_read(store, find(store, "a").data, sizeof values, values);
    assert_true(values[0] == 0 && values[1] == 0);
    assert_refused(wh_tensor_source_check(store), WH_IO, "cut short while it was being read");
    wh_tensor_source_destroy(store);
}

static void a_small_file_stays_readable_once_it_is_cut(void **state) {
    (void)state;
    scratch_write_text("config.json", "{}");
    wh_whole_file file;
    assert_int_equal(wh_file_read_whole("config.json", &file), WH_OK);
    assert_int_equal(truncate("config.json", 0), 0);
    assert_memory_equal(file.data, "{}", 2);
    wh_file_free(&file);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(tensors_keep_their_type_shape_and_bytes),
        SCRATCH_TEST(a_header_may_have_any_length),
        SCRATCH_TEST(an_unusable_tensor_is_refused_only_when_asked_for),
        SCRATCH_TEST(a_file_cut_at_any_byte_is_refused),
        SCRATCH_TEST(another_kind_of_file_is_named),
        SCRATCH_TEST(a_header_that_misdescribes_the_data_is_refused),
        SCRATCH_TEST(a_changed_byte_never_gives_a_tensor_outside_the_data),
        SCRATCH_TEST(the_index_chooses_between_shards),
        SCRATCH_TEST(a_broken_index_gets_its_cause),
        SCRATCH_TEST(a_folder_without_safetensors_says_what_it_needs),
        SCRATCH_TEST(a_file_cut_after_it_was_opened_gives_zeros_and_an_error),
        SCRATCH_TEST(a_small_file_stays_readable_once_it_is_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
