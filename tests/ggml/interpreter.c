/* Runs a library's main, with it and its ggml outside the global scope, as Python loads them. */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    if (!library) return puts(dlerror()), 1;
    int (*its_main)(int, char **) = dlsym(library, "main");
    return its_main(argc - 1, argv + 1);
}
