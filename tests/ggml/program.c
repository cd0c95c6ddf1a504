/* Opens the CPU and computes attention as llama.cpp does, and prints the plug-in's messages.
 * With the argument "load" it first loads back ends, as only some of llama.cpp's tools do. */
#include <stdio.h>
#include <string.h>

#include "graphs.h"

static void print_ours(enum ggml_log_level level, const char *text, void *context) {
    (void)level, (void)context;
    if (strstr(text, "writehead: ") == text) fputs(text, stdout);
}

int main(int argc, char **argv) {
    ggml_log_set(print_ours, NULL);
    for (int time = 0; time < 2; time++) {
        if (strcmp(argv[argc - 1], "load") == 0) ggml_backend_load_all();
        ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
        struct ggml_context *context = new_context();
        struct ggml_tensor *node = add_attention(context, (attention){0}, NULL);
        if (ggml_backend_graph_compute(cpu, graph_of(context, node))) return 1;
        ggml_free(context);
        ggml_backend_free(cpu);
    }
    puts("computed twice");
    return 0;
}
