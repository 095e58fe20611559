// Drives llama.cpp's library, in either of the releases that the tests have. It loads $GGML_BACKEND_PATH, if set.
//
//   driver MODEL [NAME=VALUE]...   follows `script`, and writes every token's float32 logits to the file `logits`
//   driver --host HOST --port N    offers the plug-in's devices through ggml's RPC server
//
// | Script        | Does |
// |---------------|------|
// | d 2 0 5 1 3   | decodes a batch of 2 sequences: 5 more tokens of sequence 0, and 3 of sequence 1 |
// | r 0 2         | takes back the last 2 tokens of sequence 0, or all of them if that is -1 |
// | c 0 1         | makes sequence 1 a copy of sequence 0 |
// | s 0 1         | the same, by saving and restoring |

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "driver: failed: %s\n", #condition), exit(1)

enum { MAX_BATCH = 1024, MAX_DEVICES = 16 };

static char **settings;
static FILE *script, *logits;

static const char *text_of(const char *name, const char *otherwise) {
    size_t len = strlen(name);
    for (char **setting = settings; *setting; setting++)
        if (strncmp(*setting, name, len) == 0 && (*setting)[len] == '=') return *setting + len + 1;
    return otherwise;
}

static int number_of(const char *name, const char *otherwise) { return atoi(text_of(name, otherwise)); }

static void print_log(enum ggml_log_level level, const char *text, void *unused) {
    (void)level, (void)unused;
    fputs(text, stderr);
}

static void *rpc_function(const char *name) {
    CHECK(ggml_backend_reg_by_name("RPC"));
    return ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("RPC"), name);
}

static size_t add_devices(ggml_backend_dev_t *devices, size_t count, ggml_backend_reg_t registry) {
    CHECK(registry);
    for (size_t i = 0; i < ggml_backend_reg_dev_count(registry); i++) devices[count++] = ggml_backend_reg_dev_get(registry, i);
    return count;
}

static struct llama_context *start(const char *path, ggml_backend_dev_t *devices) {
    struct llama_model_params loading = llama_model_default_params();
    const char *mode = text_of("mode", "layer");
    loading.devices = devices;
    loading.n_gpu_layers = 99;
    loading.split_mode = mode[0] == 't' ? LLAMA_SPLIT_MODE_TENSOR : mode[0] == 'r' ? LLAMA_SPLIT_MODE_ROW : LLAMA_SPLIT_MODE_LAYER;
    loading.use_extra_bufts = false;
    struct llama_model_tensor_buft_override on_cpu[] = {{text_of("cpu", NULL), ggml_backend_cpu_buffer_type()}, {0}};
    loading.tensor_buft_overrides = on_cpu;
    struct llama_model *model = llama_model_load_from_file(path, loading);
    CHECK(model);
    fprintf(stderr, "driver: vocabulary of %d\n", llama_vocab_n_tokens(llama_model_get_vocab(model)));

    struct llama_context_params running = llama_context_default_params();
    running.n_ctx = number_of("context", "256");
    running.n_batch = running.n_ubatch = number_of("batch", "64");
    running.n_seq_max = number_of("sequences", "1");
    running.n_rs_seq = number_of("rollback", "0");
    running.kv_unified = number_of("unified", "1");
    running.n_threads = running.n_threads_batch = 1;
    running.flash_attn_type = number_of("flash", "1") ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++)
        if (ggml_type_name(type) && strcmp(ggml_type_name(type), text_of("cache", "f16")) == 0) running.type_k = running.type_v = type;
    struct llama_context *context = llama_init_from_model(model, running);
    CHECK(context);
    return context;
}

static void decode(struct llama_context *context, int sequences) {
    static unsigned drawn;
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    struct llama_batch batch = llama_batch_init(MAX_BATCH, 0, 1);
    for (int sequence, count; sequences-- > 0;) {
        CHECK(fscanf(script, "%d %d", &sequence, &count) == 2);
        for (int position = llama_memory_seq_pos_max(llama_get_memory(context), sequence) + 1; count-- > 0;) {
            const int i = batch.n_tokens++;
            batch.token[i] = (++drawn * 2654435761u >> 8) % vocabulary;
            batch.pos[i] = position++;
            batch.n_seq_id[i] = batch.logits[i] = 1;
            batch.seq_id[i][0] = sequence;
        }
    }
    CHECK(llama_decode(context, batch) == 0);
    for (int i = 0; i < batch.n_tokens; i++) fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary, logits);
    llama_batch_free(batch);
}

static void edit(struct llama_context *context, char command, int sequence, int other) {
    llama_memory_t memory = llama_get_memory(context);
    if (command == 'r') {
        CHECK(llama_memory_seq_rm(memory, sequence, other < 0 ? -1 : llama_memory_seq_pos_max(memory, sequence) + 1 - other, -1));
        return;
    }
    CHECK(llama_memory_seq_rm(memory, other, -1, -1));
    if (command == 'c') {
        llama_memory_seq_cp(memory, sequence, other, -1, -1);
        return;
    }
    const size_t len = llama_state_seq_get_size(context, sequence);
    uint8_t *state = malloc(len);
    CHECK(llama_state_seq_get_data(context, state, len, sequence) == len);
    CHECK(llama_state_seq_set_data(context, state, len, other) == len);
    free(state);
}

int main(int count, char **arguments) {
    CHECK(count >= 2);
    settings = arguments + 2;
    llama_log_set(print_log, NULL);
    ggml_backend_dev_t devices[MAX_DEVICES] = {0};
    size_t device_count = 0;
    if (getenv("GGML_BACKEND_PATH")) device_count = add_devices(devices, 0, ggml_backend_load(getenv("GGML_BACKEND_PATH")));
    if (strcmp(arguments[1], "--host") == 0) {
        void (*serve)(const char *, const char *, size_t, size_t, ggml_backend_dev_t *) = rpc_function("ggml_backend_rpc_start_server");
        setvbuf(stdout, NULL, _IONBF, 0);
        char address[64];
        CHECK(count == 5);
        snprintf(address, sizeof address, "%s:%s", arguments[2], arguments[4]);
        serve(address, NULL, 1, device_count, devices);
        return 1;
    }
    if (text_of("rpc", NULL)) {
        ggml_backend_reg_t (*connect)(const char *) = rpc_function("ggml_backend_rpc_add_server");
        add_devices(devices, device_count, connect(text_of("rpc", NULL)));
    }

    struct llama_context *context = start(arguments[1], devices);
    script = fmemopen((char *)text_of("script", NULL), strlen(text_of("script", NULL)), "r");
    CHECK((logits = fopen(text_of("logits", ""), "w")));
    char command;
    for (int first, second; fscanf(script, " %c %d", &command, &first) == 2;) {
        if (command == 'd') {
            decode(context, first);
        } else {
            CHECK(fscanf(script, "%d", &second) == 1);
            edit(context, command, first, second);
        }
    }
    struct llama_model *model = (struct llama_model *)llama_get_model(context);
    llama_free(context);
    llama_model_free(model);
    return fclose(logits);
}
