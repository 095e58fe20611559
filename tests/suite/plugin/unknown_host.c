// unknown_host PLUGIN VERSION TENSOR TYPE BUFFER DEVICE BACKEND GRAPH: poses as a ggml, and exits with 3 if the plug-in
// refuses it. TENSOR and GRAPH are sizes in bytes, and the rest say how many words come before a field.

#include <dlfcn.h>
#include <stdlib.h>

static char **arguments;

const char *ggml_version(void) { return arguments[2]; }

size_t ggml_tensor_overhead(void) { return atoi(arguments[3]); }

void *ggml_backend_buft_get_device(void **type) { return type[atoi(arguments[4])]; }

void *ggml_backend_buffer_get_type(void **buffer) { return buffer[atoi(arguments[5])]; }

void *ggml_backend_dev_backend_reg(void **device) { return device[atoi(arguments[6])]; }

void *ggml_backend_get_device(void **backend) { return backend[atoi(arguments[7])]; }

void *ggml_init(void) { return NULL; }

void ggml_free(void) {}

// The third word points to the nodes, which follow the graph.
void *ggml_new_graph_custom(void) {
    static char *graph[32];
    graph[2] = (char *)graph + atoi(arguments[8]);
    return graph;
}

int main(int count, char **given) {
    arguments = given;
    void *plugin = count == 9 ? dlopen(given[1], RTLD_NOW) : NULL;
    if (!plugin) {
        return 1;
    }
    void *(*init)(void) = dlsym(plugin, "ggml_backend_init");
    return init() ? 0 : 3;
}
