/* Runs multi-query attention on a pool of pthreads, as an engine with threads of its own would.
 * There is only one KV head, so writehead divides its keys among them.
 *
 *   cc thread_pool.c -pthread $(pkg-config --cflags --libs writehead) */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <writehead/attention.h>

enum { THREADS = 4, HEADS = 32, HEAD_DIM = 64, KEYS = 16384 };

typedef struct pool {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    wh_executor_task *task;
    void *argument;
    int unstarted, unfinished; /* tasks */
    bool closing;
} pool;

/* The lock is held on entry and on return. */
static void take_tasks(pool *p) {
    while (p->unstarted) {
        int index = --p->unstarted; /* any order will do */
        pthread_mutex_unlock(&p->lock);
        p->task(p->argument, index);
        pthread_mutex_lock(&p->lock);
        if (--p->unfinished == 0) pthread_cond_broadcast(&p->changed);
    }
}

static void *serve(void *context) {
    pool *p = context;
    pthread_mutex_lock(&p->lock);
    for (take_tasks(p); !p->closing; take_tasks(p)) pthread_cond_wait(&p->changed, &p->lock);
    pthread_mutex_unlock(&p->lock);
    return NULL;
}

/* All that writehead needs of a pool. The calling thread takes tasks too. */
static void run(void *context, int count, wh_executor_task *task, void *argument) {
    pool *p = context;
    pthread_mutex_lock(&p->lock);
    p->task = task;
    p->argument = argument;
    p->unstarted = p->unfinished = count;
    pthread_cond_broadcast(&p->changed);
    take_tasks(p);
    while (p->unfinished) pthread_cond_wait(&p->changed, &p->lock);
    pthread_mutex_unlock(&p->lock);
}

static void check(wh_status status) {
    if (status == WH_OK) return;
    fprintf(stderr, "thread_pool: %s\n", wh_last_error());
    exit(EXIT_FAILURE);
}

static void attend(int threads, void *out) {
    static float q[HEADS * HEAD_DIM], kv[KEYS * HEAD_DIM];
    for (int i = 0; i < HEADS * HEAD_DIM; i++) q[i] = (float)(i % 7 - 3);
    for (int i = 0; i < KEYS * HEAD_DIM; i++) kv[i] = (float)(i % 101) / 101;
    wh_attention_desc desc = {.heads = HEADS,
                              .kv_heads = 1,
                              .head_dim = HEAD_DIM,
                              .queries = 1,
                              .keys = KEYS,
                              .threads = threads};
    check(wh_attention(&desc, &(wh_tensor){q}, &(wh_kv){.k = {kv}, .v = {kv}}, &(wh_tensor){out},
                       NULL));
}

int main(void) {
    static pool p = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
    pthread_t others[THREADS - 1];
    for (int i = 0; i < THREADS - 1; i++)
        if (pthread_create(&others[i], NULL, serve, &p)) return EXIT_FAILURE;

    static char pooled[HEADS * HEAD_DIM * sizeof(float)], alone[sizeof pooled];
    check(wh_set_executor(&(wh_executor){.run = run, .context = &p, .threads = THREADS}));
    attend(0, pooled);
    check(wh_set_executor(NULL));
    attend(1, alone);
    bool same = memcmp(pooled, alone, sizeof pooled) == 0;
    printf("%d threads give %s bits as one\n", THREADS, same ? "the same" : "NOT the same");

    pthread_mutex_lock(&p.lock);
    p.closing = true;
    pthread_cond_broadcast(&p.changed);
    pthread_mutex_unlock(&p.lock);
    for (int i = 0; i < THREADS - 1; i++) pthread_join(others[i], NULL);
    return same ? EXIT_SUCCESS : EXIT_FAILURE;
}
