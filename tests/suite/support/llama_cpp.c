// Asks llama.cpp for what its own tools don't print. It reads stdin and writes stdout.
//
//   logits MODEL     int32 token ids in; every token's float32 logits out
//   q4_0 MODEL       the same, with a q4_0 cache
//   tokenize MODEL   texts, each ended by a NUL, in; a line of ids for each out

#include <llama.h>
#include <stdio.h>
#include <string.h>

enum { MAX_INPUT = 1 << 20 };

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static int print_logits(struct llama_model *model, bool quantized) {
    static llama_token tokens[MAX_INPUT];
    int count = (int)fread(tokens, sizeof *tokens, MAX_INPUT, stdin);

    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = options.n_ubatch = count;
    options.n_threads = options.n_threads_batch = 1;
    // Its flash attention sums in f16, which alone can use up the tolerance.
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    if (quantized) {
        options.type_k = options.type_v = GGML_TYPE_Q4_0;
        options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    }
    struct llama_context *context = llama_init_from_model(model, options);
    if (!context) return 1;

    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = tokens[i];
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;
    }
    if (llama_decode(context, batch) != 0) return 1;
    size_t values = (size_t)count * llama_vocab_n_tokens(llama_model_get_vocab(model));
    return fwrite(llama_get_logits(context), sizeof(float), values, stdout) != values;
}

static int print_tokens(struct llama_model *model) {
    static char texts[MAX_INPUT + 1];
    static llama_token tokens[MAX_INPUT];
    const char *end = texts + fread(texts, 1, MAX_INPUT, stdin);
    for (const char *text = texts; text < end; text += strlen(text) + 1) {
        int count = llama_tokenize(llama_model_get_vocab(model), text, strlen(text), tokens, MAX_INPUT, true, true);
        if (count < 0) return 1;
        for (int i = 0; i < count; i++) printf("%d ", tokens[i]);
        putchar('\n');
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    bool tokenize = strcmp(argv[1], "tokenize") == 0;
    llama_log_set(log_errors, NULL);
    llama_backend_init();

    ggml_backend_dev_t no_devices[] = {NULL};
    struct llama_model_params options = llama_model_default_params();
    options.devices = no_devices;
    options.vocab_only = tokenize;
    struct llama_model *model = llama_model_load_from_file(argv[2], options);
    if (!model) return 1;
    return tokenize ? print_tokens(model) : print_logits(model, strcmp(argv[1], "q4_0") == 0);
}
