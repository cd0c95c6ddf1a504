/* A graph of ggml_flash_attn_ext nodes over borrowed memory, for peer_ggml.py.
 * It is compiled against each ggml build, since their structs and type numbers differ.
 * A process holds one graph, until it ends. */
#include <math.h>
#include <string.h>

#include "ggml-backend.h"
#include "ggml.h"

/* ik_llama.cpp forked before the CPU backend had its own header and a pool of threads. */
#if __has_include("ggml-cpu.h")
#include "ggml-cpu.h"
#define UPSTREAM
#endif

/* A strided array. The axes are in ggml's order, the contiguous one first. */
typedef struct view {
    void *data;
    int type;
    int64_t sizes[4];
    size_t strides[3]; /* of the other three axes, in bytes */
} view;

enum { MAX_TENSORS = 1 << 16 };

static struct ggml_context *context;
static struct ggml_cgraph *graph;
static ggml_backend_t backend;
static ggml_backend_graph_plan_t plan;

/* False on failure. */
bool driver_start(int threads) {
    size_t bytes =
        MAX_TENSORS * ggml_tensor_overhead() + ggml_graph_overhead_custom(MAX_TENSORS, false);
    context = ggml_init((struct ggml_init_params){.mem_size = bytes, .no_alloc = true});
    backend = ggml_backend_cpu_init();
    if (!context || !backend) return false;
    graph = ggml_new_graph_custom(context, MAX_TENSORS, false);
    ggml_backend_cpu_set_n_threads(backend, threads);
#ifdef UPSTREAM
    struct ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    ggml_backend_cpu_set_threadpool(backend, ggml_threadpool_new(&pool));
#endif
    return true;
}

/* -1 if the build has no type of this name. */
int driver_type(const char *name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        const char *known = ggml_type_name(type);
        if (known && strcmp(known, name) == 0) return type;
    }
    return -1;
}

int driver_row_bytes(int type, int width) { return (int)ggml_row_size(type, width); }

void driver_convert(int type, const float *from, void *to, int count) {
#ifdef UPSTREAM
    ggml_from_float_t convert = ggml_get_type_traits_cpu(type)->from_float;
#else
    ggml_from_float_t convert = ggml_internal_get_type_traits(type).from_float;
#endif
    if (type == GGML_TYPE_F32) memcpy(to, from, count * sizeof *from);
    else convert(from, to, count);
}

static struct ggml_tensor *tensor_of(const view *v) {
    struct ggml_tensor *tensor = ggml_new_tensor(context, v->type, 4, v->sizes);
    tensor->data = v->data;
    memcpy(tensor->nb + 1, v->strides, sizeof v->strides);
    return tensor;
}

/* out is contiguous f32 [batch][queries][heads][value_dim]. */
void driver_add(const view *q, const view *k, const view *v, const view *mask, void *out) {
    float scale = 1 / sqrtf((float)q->sizes[0]);
    struct ggml_tensor *node = ggml_flash_attn_ext(context, tensor_of(q), tensor_of(k),
                                                   tensor_of(v), tensor_of(mask), scale, 0, 0);
    node->data = out;
    ggml_build_forward_expand(graph, node);
}

/* The first run, which is never timed, also plans. False on failure. */
bool driver_run(void) {
    if (!plan) plan = ggml_backend_graph_plan_create(backend, graph);
    return plan && ggml_backend_graph_plan_compute(backend, plan) == GGML_STATUS_SUCCESS;
}
