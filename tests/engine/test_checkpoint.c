/* Telling folders from hub names, and finding files without a network. */
#include "scratch_folder.h"

#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "base/sizes.h"
#include "checkpoint/checkpoint.h"
#include "hub/hub.h"

#define COMMIT "0123456789abcdef0123456789abcdef01234567"
#define CACHED "cache/models--owner--name/"

static wh_checkpoint *open_model(const char *model) {
    wh_checkpoint *checkpoint = NULL;
    assert_int_equal(wh_checkpoint_open(model, NULL, NULL, &checkpoint), WH_OK);
    return checkpoint;
}

static void assert_models_refused(const char *const *models, wh_status status, const char *words) {
    for (; *models; models++) {
        wh_checkpoint *checkpoint = NULL;
        assert_refused(wh_checkpoint_open(*models, NULL, NULL, &checkpoint), status, words);
        assert_null(checkpoint);
    }
}

#define MODELS(...) ((const char *const[]){__VA_ARGS__, NULL})

static void a_folder_gives_paths_that_stay_valid(void **state) {
    (void)state;
    scratch_write_text("my model@2/config.json", "{}");
    scratch_write_text("my model@2/tokenizer.json", "{}");
    wh_checkpoint *checkpoint = open_model("my model@2/");
    const char *config, *tokenizer, *other = NULL;
    assert_int_equal(wh_checkpoint_file(checkpoint, "config.json", &config), WH_OK);
    assert_int_equal(wh_checkpoint_file(checkpoint, "tokenizer.json", &tokenizer), WH_OK);
    assert_refused(wh_checkpoint_file(checkpoint, "a.json", &other), WH_NOT_FOUND, "no a.json");
    assert_string_equal(config, "my model@2/config.json");
    assert_string_equal(tokenizer, "my model@2/tokenizer.json");
    assert_null(other);
    wh_checkpoint_destroy(checkpoint);
}

static void a_dangling_link_is_not_taken_for_an_absent_file(void **state) {
    (void)state;
    assert_int_equal(symlink("blobs/gone", "config.json"), 0);
    wh_checkpoint *checkpoint = open_model(".");
    const char *path;
    assert_refused(wh_checkpoint_file(checkpoint, "config.json", &path), WH_CORRUPT, "link");
    wh_checkpoint_destroy(checkpoint);
}

static void a_file_name_cannot_leave_the_folder(void **state) {
    (void)state;
    scratch_write_text("model/config.json", "{}");
    scratch_write_text("secret", "{}");
    static const char *const files[] = {"../secret", "..", "/secret", "a/../../secret", "", "a\\b"};
    wh_checkpoint *checkpoint = open_model("model");
    const char *path;
    for (size_t i = 0; i < WH_COUNT(files); i++)
        assert_refused(wh_checkpoint_file(checkpoint, files[i], &path), WH_INVALID, "own folder");
    wh_checkpoint_destroy(checkpoint);
}

static void a_missing_path_is_not_taken_for_a_name(void **state) {
    (void)state;
    scratch_write_text("models/gpt2/config.json", "{}");
    assert_models_refused(MODELS("./gpt2", "../no-such-model", "/no-such-model", "~/gpt2", "a/b/c",
                                 "gpt2/", "C:\\gpt2", "a/../b@main"),
                          WH_NOT_FOUND, "does not exist");
    assert_models_refused(MODELS("models/gtp2", "model.safetensors"), WH_NOT_FOUND, "@main");
    wh_checkpoint_destroy(open_model("models/gtp2@main"));
}

static void other_things_given_as_a_model_are_named(void **state) {
    (void)state;
    scratch_write_text("model/config.json", "{}");
    assert_models_refused(MODELS("model/config.json"), WH_INVALID, "is a file");
    assert_models_refused(MODELS(""), WH_INVALID, "empty");
    assert_models_refused(MODELS("https://huggingface.co/gpt2"), WH_INVALID, "URL");
    static char endless[2 * PATH_MAX];
    memset(endless, 'a', sizeof endless - 1);
    assert_models_refused(MODELS(endless), WH_INVALID, "longer than");
}

static void a_name_cannot_leave_its_cache_folder(void **state) {
    (void)state;
    assert_models_refused(MODELS("a/..", "a--b", "a b", "a?b", "a/b%2F", "@main"), WH_NOT_FOUND,
                          "owner/name");
    assert_models_refused(MODELS("a@", "a@..", "a@b/../../c", "a@/b", "a@b/", "a@b\nc"), WH_INVALID,
                          "revision");
}

static void a_cached_model_is_found_by_branch_and_by_commit(void **state) {
    (void)state;
    scratch_write_text(CACHED "refs/main", COMMIT);
    scratch_write_text(CACHED "refs/refs/pr/1", COMMIT "\r\n");
    scratch_write_text(CACHED "snapshots/" COMMIT "/config.json", "{}");
    const char *const *name = MODELS("owner/name", "owner/name@refs/pr/1", ("owner/name@" COMMIT));
    for (const char *path; *name; name++) {
        wh_checkpoint *checkpoint = open_model(*name);
        assert_int_equal(wh_checkpoint_file(checkpoint, "config.json", &path), WH_OK);
        assert_string_equal(path, CACHED "snapshots/" COMMIT "/config.json");
        assert_refused(wh_checkpoint_file(checkpoint, "a", &path), WH_NOT_FOUND, "HF_HUB_OFFLINE");
        wh_checkpoint_destroy(checkpoint);
    }
}

static void a_ref_that_is_no_commit_is_not_followed(void **state) {
    (void)state;
    scratch_write_text(CACHED "refs/main", "..");
    scratch_write_text(CACHED "snapshots/" COMMIT "/config.json", "{}");
    scratch_write_text(CACHED "config.json", "{}");
    wh_checkpoint *checkpoint = open_model("owner/name");
    const char *path;
    assert_int_equal(wh_checkpoint_file(checkpoint, "config.json", &path), WH_NOT_FOUND);
    wh_checkpoint_destroy(checkpoint);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(a_folder_gives_paths_that_stay_valid),
        SCRATCH_TEST(a_dangling_link_is_not_taken_for_an_absent_file),
        SCRATCH_TEST(a_file_name_cannot_leave_the_folder),
        SCRATCH_TEST(a_missing_path_is_not_taken_for_a_name),
        SCRATCH_TEST(other_things_given_as_a_model_are_named),
        SCRATCH_TEST(a_name_cannot_leave_its_cache_folder),
        SCRATCH_TEST(a_cached_model_is_found_by_branch_and_by_commit),
        SCRATCH_TEST(a_ref_that_is_no_commit_is_not_followed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
