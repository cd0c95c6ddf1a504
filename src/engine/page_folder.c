/* Writes and evicts the files of a page folder.
 *
 * Whoever writes holds a lock on the file `usage`, which has the total of the files' sizes. It is
 * raised before a write, so a kill can only leave it too high, and each eviction counts anew. A
 * file is written as `partial` and then renamed. It is not synced: one that a power cut has torn
 * fails its checksums. */
#include "engine/page_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/sizes.h"
#include "checkpoint/files.h"
#include "tokenizer/text.h"

enum { NANOSECONDS = 1000000000, LOCK_MILLISECONDS = 5000 };
#define BACKLOG_SECONDS 0.25 /* a writer that is busy for longer has fallen behind */

typedef struct task_queue {
    wh_page_task *first, *last;
} task_queue;

struct wh_page_folder {
    char path[PATH_MAX];
    int descriptor;
    int64_t limit;
    _Atomic int64_t failures;

    /* The writer's own. */
    pthread_t writer;
    bool started, lock_is_stuck;
    int64_t oldest_use; /* among the files that the latest eviction left */

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    task_queue uses, writes; /* a task stays first in its queue until it is done */
    size_t queued_bytes, queue_bytes;
    bool closing;
};

/* ---- The folder ---- */

/* Whoever could write to it could change what the model sees, and its names confirm a guess at a
 * prompt. */
static wh_status open_private(const char *path, int *descriptor) {
    WH_TRY(wh_path_make_parents(path));
    if (mkdir(path, 0700) != 0 && errno != EEXIST) return wh_path_fail("create", path);
    *descriptor = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat info;
    if (*descriptor < 0 || fstat(*descriptor, &info) != 0) return wh_path_fail("open", path);
    if (info.st_uid != geteuid()) return WH_FAIL(WH_INVALID, "%s belongs to another user", path);
    if (info.st_mode & 077)
        return WH_FAIL(WH_INVALID, "other users have access to %s; give it mode 700", path);
    return access(path, W_OK) == 0 ? WH_OK : wh_path_fail("write to", path);
}

/* Somebody may clear the cache by deleting the folder. The descriptor keeps its number. */
static void replace_if_deleted(const wh_page_folder *f) {
    struct stat info;
    if (fstat(f->descriptor, &info) == 0 && info.st_nlink > 0) return;
    int fresh = -1;
    if (open_private(f->path, &fresh) == WH_OK) dup3(fresh, f->descriptor, O_CLOEXEC);
    if (fresh >= 0) close(fresh);
}

/* Gives `usage`, locked, or -1. A stopped process that holds the lock is waited for only once. */
static int lock_usage(wh_page_folder *f) {
    replace_if_deleted(f);
    int usage = openat(f->descriptor, "usage", O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    for (int waited = 0; usage >= 0 && flock(usage, LOCK_EX | LOCK_NB) != 0; waited++) {
        if (errno != EWOULDBLOCK || f->lock_is_stuck || waited == LOCK_MILLISECONDS) {
            close(usage);
            usage = -1;
        }
        usleep(1000);
    }
    f->lock_is_stuck = usage < 0;
    return usage;
}

static bool write_total(int usage, int64_t total) {
    return pwrite(usage, &total, sizeof total, 0) == sizeof total;
}

/* ---- Evicting ---- */

typedef struct listed_file {
    int64_t used, bytes;
    char name[WH_PAGE_NAME_DIGITS + 1];
} listed_file;

/* False unless it is one of ours. A use in the future counts as the oldest, or else a clock that
 * was set back would keep the file for good. */
static bool describe(const wh_page_folder *f, const char *name, listed_file *file) {
    struct stat info;
    if (strspn(name, "0123456789abcdef") != WH_PAGE_NAME_DIGITS || name[WH_PAGE_NAME_DIGITS] ||
        fstatat(f->descriptor, name, &info, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(info.st_mode))
        return false;
    bool past = info.st_mtime >= 0 && info.st_mtime <= time(NULL) + 1;
    *file = (listed_file){past ? info.st_mtime * (int64_t)NANOSECONDS + info.st_mtim.tv_nsec : 0,
                          wh_round_up(info.st_size, WH_PAGE_FOLDER_BLOCK)};
    memcpy(file->name, name, sizeof file->name);
    return true;
}

static bool list_files(const wh_page_folder *f, wh_list *files) {
    int descriptor = openat(f->descriptor, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *folder = descriptor < 0 ? NULL : fdopendir(descriptor);
    if (!folder && descriptor >= 0) close(descriptor);
    if (!folder) return false;
    bool whole = true;
    listed_file file;
    for (const struct dirent *entry; whole && (entry = readdir(folder));)
        whole = !describe(f, entry->d_name, &file) ||
                wh_list_append(files, &file, sizeof file) == WH_OK;
    closedir(folder);
    return whole;
}

static int by_use(const void *a, const void *b) {
    int64_t first = ((const listed_file *)a)->used, second = ((const listed_file *)b)->used;
    return (first > second) - (first < second);
}

/* Deletes files that were last used before `used` until at most `target` bytes are left. Returns
 * what is left, or -1. */
static int64_t evict(wh_page_folder *f, int64_t target, int64_t used) {
    wh_list list = {0};
    bool listed = list_files(f, &list);
    listed_file *files = list.data;
    size_t count = listed ? list.bytes / sizeof *files : 0, next = 0;
    if (count) qsort(files, count, sizeof *files, by_use);
    int64_t total = 0;
    for (size_t i = 0; i < count; i++) total += files[i].bytes;
    for (; next < count && total > target && files[next].used < used; next++)
        if (unlinkat(f->descriptor, files[next].name, 0) == 0) total -= files[next].bytes;
    f->oldest_use = next < count ? files[next].used : 0;
    free(files);
    return listed ? total : -1;
}

/* ---- Writing ---- */

static bool set_use(const wh_page_folder *f, const char *name, int64_t used) {
    struct timespec when = {used / NANOSECONDS, used % NANOSECONDS};
    return utimensat(f->descriptor, name, (struct timespec[]){when, when}, AT_SYMLINK_NOFOLLOW) ==
           0;
}

/* False if there is no such file. */
static bool record_use(const wh_page_folder *f, const wh_page_task *task) {
    listed_file file;
    if (!describe(f, task->name, &file)) return false;
    if (file.used < task->used) set_use(f, task->name, task->used);
    return true;
}

/* Returns 0 or an errno. */
static int write_file(const wh_page_folder *f, const wh_page_task *task) {
    unlinkat(f->descriptor, "partial", 0);
    int file = openat(f->descriptor, "partial", O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0) return errno;
    size_t done = 0;
    for (ssize_t put; done < task->bytes; done += put)
        if ((put = write(file, task->content + done, task->bytes - done)) <= 0) break;
    if (close(file) == 0 && done == task->bytes && set_use(f, "partial", task->used) &&
        renameat(f->descriptor, "partial", f->descriptor, task->name) == 0)
        return 0;
    int error = errno ? errno : EIO;
    unlinkat(f->descriptor, "partial", 0);
    return error;
}

/* An eviction frees a tenth more than is needed, so that listing the folder costs little for each
 * file. A file that would itself be the first to go is left out, which is no failure. */
static bool add_file(wh_page_folder *f, int usage, const wh_page_task *task) {
    int64_t bytes = wh_round_up((int64_t)task->bytes, WH_PAGE_FOLDER_BLOCK), total;
    bool counted = pread(usage, &total, sizeof total, 0) == sizeof total && total >= 0;
    if (!counted) total = evict(f, f->limit, INT64_MAX);
    if (total > f->limit - bytes && task->used > f->oldest_use)
        total = evict(f, f->limit - f->limit / 10 - bytes, task->used);
    if (total < 0) return false;
    if (total > f->limit - bytes) return write_total(usage, total);
    int error = write_total(usage, total + bytes) ? write_file(f, task) : errno;
    if ((error == ENOSPC || error == EDQUOT) && task->used > f->oldest_use) {
        total = evict(f, total - total / 10 - bytes, task->used);
        if (total >= 0 && write_total(usage, total + bytes)) error = write_file(f, task);
    }
    if (error) write_total(usage, total);
    return !error;
}

static void do_task(wh_page_folder *f, const wh_page_task *task) {
    if (record_use(f, task) || !task->bytes) return;
    int usage = lock_usage(f);
    if (usage < 0 || !add_file(f, usage, task)) f->failures++;
    if (usage >= 0) close(usage);
}

/* The limit may be lower than that of the last run, which may also have been killed. */
static void tidy(wh_page_folder *f) {
    int usage = lock_usage(f);
    if (usage < 0) return;
    unlinkat(f->descriptor, "partial", 0);
    write_total(usage, evict(f, f->limit, INT64_MAX));
    close(usage);
}

/* Uses come first, so that a write does not evict the pages that lead to it. */
static void *run_writer(void *folder) {
    wh_page_folder *f = folder;
    double busy_since = wh_seconds();
    tidy(f);
    pthread_mutex_lock(&f->lock);
    while (f->queued_bytes || !f->closing) {
        task_queue *queue = f->uses.first ? &f->uses : &f->writes;
        wh_page_task *task = queue->first;
        if (!task) {
            pthread_cond_wait(&f->changed, &f->lock);
            busy_since = wh_seconds();
            continue;
        }
        pthread_mutex_unlock(&f->lock);
        do_task(f, task);
        pthread_mutex_lock(&f->lock);
        queue->first = task->next;
        f->queued_bytes -= sizeof *task + task->bytes;
        bool caught_up = !f->queued_bytes;
        pthread_mutex_unlock(&f->lock);
        free(task);
        /* free() returns only the heap's end to the system, and a backlog may be large. */
        if (caught_up && wh_seconds() - busy_since > BACKLOG_SECONDS) malloc_trim(0);
        pthread_mutex_lock(&f->lock);
    }
    pthread_mutex_unlock(&f->lock);
    return NULL;
}

/* ---- The owner's calls ---- */

/* The writer blocks signals: they are the program's, and SIGXFSZ would end it. Those of its own
 * faults stay open, or a fault would end the program without running its crash handler. */
static wh_status start_writer(wh_page_folder *f) {
    static const int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < WH_COUNT(faults); i++) sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(&f->writer, NULL, run_writer, f);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    f->started = !error;
    return error ? WH_FAIL(WH_NO_MEMORY, "cannot start a thread: %s", strerror(error)) : WH_OK;
}

wh_status wh_page_folder_open(const char *parent, int64_t limit, size_t queue_bytes,
                              wh_page_folder **folder) {
    wh_page_folder *f = wh_calloc(1, sizeof *f, "the disk cache");
    if (!f) return WH_NO_MEMORY;
    *f = (wh_page_folder){.descriptor = -1,
                          .limit = limit,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .changed = PTHREAD_COND_INITIALIZER,
                          .queue_bytes = queue_bytes};
    wh_status status = wh_path_format(f->path, "%s/" WH_PAGE_FOLDER_NAME, parent);
    if (status == WH_OK) status = open_private(f->path, &f->descriptor);
    if (status == WH_OK) status = start_writer(f);
    if (status == WH_OK) *folder = f;
    else wh_page_folder_close(f);
    return status;
}

void wh_page_folder_close(wh_page_folder *f) {
    if (!f) return;
    pthread_mutex_lock(&f->lock);
    f->closing = true;
    pthread_cond_signal(&f->changed);
    pthread_mutex_unlock(&f->lock);
    if (f->started) pthread_join(f->writer, NULL);
    if (f->descriptor >= 0) close(f->descriptor);
    free(f);
}

int wh_page_folder_descriptor(const wh_page_folder *f) { return f->descriptor; }

bool wh_page_folder_has(wh_page_folder *f, const char *name) {
    pthread_mutex_lock(&f->lock);
    const wh_page_task *task = f->writes.first;
    while (task && strcmp(task->name, name) != 0) task = task->next;
    pthread_mutex_unlock(&f->lock);
    return task || faccessat(f->descriptor, name, F_OK, 0) == 0;
}

wh_page_task *wh_page_folder_begin(wh_page_folder *f, size_t bytes) {
    pthread_mutex_lock(&f->lock);
    bool has_room = f->queued_bytes + bytes <= f->queue_bytes;
    pthread_mutex_unlock(&f->lock);
    wh_page_task *task = has_room ? malloc(sizeof *task + bytes) : NULL;
    if (task) *task = (wh_page_task){.bytes = bytes};
    else if (bytes) f->failures++;
    return task;
}

void wh_page_folder_submit(wh_page_folder *f, wh_page_task *task) {
    task_queue *queue = task->bytes ? &f->writes : &f->uses;
    pthread_mutex_lock(&f->lock);
    *(queue->first ? &queue->last->next : &queue->first) = task;
    queue->last = task;
    f->queued_bytes += sizeof *task + task->bytes;
    pthread_cond_signal(&f->changed);
    pthread_mutex_unlock(&f->lock);
}

int64_t wh_page_folder_failures(const wh_page_folder *f) { return f->failures; }
