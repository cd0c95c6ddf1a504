/* Reads CPU quotas from the cgroup v1 and v2 file systems. */
#include "base/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

static int64_t folder_cpus(const char *folder, bool v2) {
    int64_t quota = read_number(folder, v2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    int64_t period = read_number(folder, v2 ? "cpu.max" : "cpu.cfs_period_us", v2);
    return quota > 0 && period > 0 ? wh_max(1, quota / period) : INT_MAX;
}

/* Walks up to the mount point. In a container that is often the only level that exists. */
static int64_t group_cpus(const char *root, const char *group, bool v2) {
    char folder[PATH_MAX];
    int mount = snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s", root, v2 ? "" : "/cpu");
    if (mount + strlen(group) + 2 > sizeof folder) return INT_MAX;
    snprintf(folder + mount, sizeof folder - mount, "%s/", group);
    int64_t cpus = INT_MAX;
    for (char *slash; (slash = strrchr(folder + mount, '/'));) {
        *slash = '\0';
        cpus = wh_min(cpus, folder_cpus(folder, v2));
    }
    return cpus;
}

static bool lists_cpu(char *controllers) {
    for (char *name; (name = strsep(&controllers, ","));)
        if (strcmp(name, "cpu") == 0) return true;
    return false;
}

int wh_cgroup_cpus(const char *root) {
    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *file = fopen(line, "re");
    if (!file) return INT_MAX;
    int64_t cpus = INT_MAX;
    while (fgets(line, sizeof line, file)) { /* id:controllers:group */
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group) continue;
        bool v2 = *controllers == '\0';
        if (v2 || lists_cpu(controllers)) cpus = wh_min(cpus, group_cpus(root, group, v2));
    }
    fclose(file);
    return (int)cpus;
}
