/* Reads CPU quotas and memory limits from the cgroup v1 and v2 file systems. */

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "base/sizes.h"

/* The field-th number on a file's first line; 0 where there is none, as for "max". */
static int64_t read_number(const char *folder, const char *name, int field) {
    char path[PATH_MAX], line[64];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return 0;
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    char *next = fgets(line, sizeof line, file);
    fclose(file);
    int64_t number = 0;
    for (int i = 0; next && i <= field; i++) number = strtoll(next, &next, 10);
    return number;
}

/* A resource: the name of its v1 controller, and its limit in one folder, or INT64_MAX. */
typedef struct resource {
    const char *controller;
    int64_t (*limit_in)(const char *folder, bool v2);
} resource;

static int64_t folder_cpus(const char *folder, bool v2) {
    int64_t quota = read_number(folder, v2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    int64_t period = read_number(folder, v2 ? "cpu.max" : "cpu.cfs_period_us", v2);
    return quota > 0 && period > 0 ? wh_max(1, quota / period) : INT64_MAX;
}

static int64_t folder_bytes(const char *folder, bool v2) {
    int64_t bytes = read_number(folder, v2 ? "memory.max" : "memory.limit_in_bytes", 0);
    return bytes > 0 ? bytes : INT64_MAX;
}

/* Walks up to the mount point. In a container that is often the only level that exists. */
static int64_t group_limit(resource r, const char *root, const char *group, bool v2) {
    char folder[PATH_MAX];
    int mount =
        snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s", root, v2 ? "" : r.controller);
    if (mount + strlen(group) + 2 > sizeof folder) return INT64_MAX;
    snprintf(folder + mount, sizeof folder - mount, "%s/", group);
    int64_t limit = INT64_MAX;
    for (char *slash; (slash = strrchr(folder + mount, '/'));) {
        *slash = '\0';
        limit = wh_min(limit, r.limit_in(folder, v2));
    }
    return limit;
}

static bool lists(char *controllers, const char *wanted) {
    for (char *name; (name = strsep(&controllers, ","));)
        if (strcmp(name, wanted) == 0) return true;
    return false;
}

static int64_t tightest_limit(resource r, const char *root) {
    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *file = fopen(line, "re");
    if (!file) return INT64_MAX;
    int64_t limit = INT64_MAX;
    while (fgets(line, sizeof line, file)) { /* id:controllers:group */
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group) continue;
        bool v2 = *controllers == '\0';
        if (v2 || lists(controllers, r.controller))
            limit = wh_min(limit, group_limit(r, root, group, v2));
    }
    fclose(file);
    return limit;
}

int wh_cgroup_cpus(const char *root) {
    return (int)wh_min(INT_MAX, tightest_limit((resource){"cpu", folder_cpus}, root));
}

int64_t wh_cgroup_bytes(const char *root) {
    return tightest_limit((resource){"memory", folder_bytes}, root);
}
