/* How the library reads its machine: CPU quotas, affinity and the cap on the instruction set. */
#include <ftw.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "support.h"

static void write_file(const char *root, const char *name, const char *text) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

/* The CPUs, or the memory, allowed in a tree of these files, given as names and texts. */
#define CPUS(...) limit_in(false, (const char *[]){__VA_ARGS__, NULL})
#define BYTES(...) limit_in(true, (const char *[]){__VA_ARGS__, NULL})

static int64_t limit_in(bool memory, const char **files) {
    char root[] = "/tmp/writehead-cgroup-XXXXXX";
    assert_non_null(mkdtemp(root));
    for (; *files; files += 2) write_file(root, files[0], files[1]);
    int64_t limit = memory ? wh_cgroup_bytes(root) : wh_cgroup_cpus(root);
    assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
    return limit;
}

#define GROUPS "proc/self/cgroup"
#define V2(group) ("sys/fs/cgroup" group "/cpu.max")
#define V1(group, quota)                                                                           \
    ("sys/fs/cgroup/cpu" group "/cpu.cfs_period_us"), "100000\n",                                  \
        ("sys/fs/cgroup/cpu" group "/cpu.cfs_quota_us"), quota

static void a_quota_is_rounded_down_to_at_least_one_cpu(void **state) {
    (void)state;
    assert_int_equal(CPUS(GROUPS, "0::/\n", V2(""), "400000 100000\n"), 4);
    assert_int_equal(CPUS(GROUPS, "0::/a\n", V2("/a"), "145000 50000\n"), 2);
    assert_int_equal(CPUS(GROUPS, "0::/a\n", V2("/a"), "50000 100000\n"), 1);
    assert_int_equal(CPUS(GROUPS, "5:cpuset:/x\n4:cpu,cpuacct:/a\n0::/\n", V1("/a", "350000\n"),
                          V1("/x", "100000\n")),
                     3);
}

static void the_tightest_ancestor_sets_the_quota(void **state) {
    (void)state;
    assert_int_equal(CPUS(GROUPS, "0::/a/b/c\n", V2("/a"), "200000 100000\n", V2("/a/b"),
                          "max 100000\n", V2("/a/b/c"), "800000 100000\n"),
                     2);
    /* A container sees its own group at the mount point, under the host's name for it. */
    assert_int_equal(CPUS(GROUPS, "3:cpu:/docker/0123\n", V1("", "600000\n")), 6);
}

static void an_absent_or_unreadable_quota_is_no_limit(void **state) {
    (void)state;
    assert_int_equal(CPUS(GROUPS, "0::/\n", V2(""), "max 100000\n"), INT_MAX);
    assert_int_equal(CPUS(GROUPS, "1:cpu:/\n", V1("", "-1\n")), INT_MAX);
    assert_int_equal(CPUS(GROUPS, "0::/\n", V2(""), "100000 0\n"), INT_MAX);
    assert_int_equal(CPUS(GROUPS, "0::/\n", V2(""), ""), INT_MAX);
    assert_int_equal(CPUS(GROUPS, "nonsense\n\n", V2(""), "100000 100000\n"), INT_MAX);
    assert_int_equal(CPUS(V2(""), "100000 100000\n"), INT_MAX);
}

static void the_tightest_ancestor_limits_the_memory(void **state) {
    (void)state;
    assert_int_equal(BYTES(GROUPS, "0::/a/b\n", "sys/fs/cgroup/a/memory.max", "8589934592\n",
                           "sys/fs/cgroup/a/b/memory.max", "max\n"),
                     8LL << 30);
    assert_int_equal(BYTES(GROUPS, "3:cpu:/\n2:memory:/docker/0123\n",
                           "sys/fs/cgroup/memory/memory.limit_in_bytes", "1048576\n"),
                     1 << 20);
    assert_int_equal(BYTES(GROUPS, "0::/\n", "sys/fs/cgroup/memory.max", "max\n"), INT64_MAX);
}

/* The library reads its machine once a process, so only children of this one may call it. */
static bool holds_in_a_child(bool (*claim)(void)) {
    pid_t child = fork();
    if (child == 0) _exit(!claim());
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}

static bool one_allowed_cpu_gives_one_thread(void) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    return sched_setaffinity(0, sizeof one, &one) == 0 && wh_default_threads() == 1;
}

static bool the_portable_cap_is_obeyed(void) {
    const char *name;
    setenv("WRITEHEAD_ISA", "portable", 1);
    return wh_isa(&name) == WH_OK && strcmp(name, "portable") == 0;
}

static bool an_unknown_cap_fails_attention_by_name(void) {
    setenv("WRITEHEAD_ISA", "avx9", 1);
    float one = 1, out = 7;
    wh_tensor input = {.data = &one};
    wh_attention_desc desc = {.heads = 1, .head_dim = 1, .queries = 1, .keys = 1};
    wh_status status = wh_attention(&desc, &input, &(wh_kv){.k = input, .v = input},
                                    &(wh_tensor){.data = &out}, NULL);
    return status == WH_INVALID && out == 7 &&
           strstr(wh_last_error(), "WRITEHEAD_ISA is 'avx9'; it must be one of: portable");
}

/* The limit is above what is mapped already, which under a sanitizer is terabytes. */
static bool a_data_limit_bounds_the_free_memory(void) {
    enum { ROOM = 64 << 20 };
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    rlim_t bytes = ROOM;
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, "VmData:", 7) == 0) bytes += 1024 * strtoull(line + 7, NULL, 10);
    if (!status || fclose(status) || setrlimit(RLIMIT_DATA, &(struct rlimit){bytes, bytes}))
        return false;
    size_t available = wh_available_memory();
    return available > ROOM / 2 && available <= ROOM;
}

static void linux_ulimit_bounds_the_free_memory(void **state) {
    (void)state;
    assert_true(holds_in_a_child(a_data_limit_bounds_the_free_memory));
}

static void the_default_thread_count_respects_affinity(void **state) {
    (void)state;
    assert_true(holds_in_a_child(one_allowed_cpu_gives_one_thread));
}

static void the_environment_caps_the_instruction_set(void **state) {
    (void)state;
    assert_true(holds_in_a_child(the_portable_cap_is_obeyed));
    assert_true(holds_in_a_child(an_unknown_cap_fails_attention_by_name));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_quota_is_rounded_down_to_at_least_one_cpu),
        cmocka_unit_test(the_tightest_ancestor_sets_the_quota),
        cmocka_unit_test(the_tightest_ancestor_limits_the_memory),
        cmocka_unit_test(an_absent_or_unreadable_quota_is_no_limit),
        cmocka_unit_test(linux_ulimit_bounds_the_free_memory),
        cmocka_unit_test(the_default_thread_count_respects_affinity),
        cmocka_unit_test(the_environment_caps_the_instruction_set),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
