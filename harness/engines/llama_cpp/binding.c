/* The calls of llama.h that take its parameter structs, whose layout changes from build to build.
 * This file is compiled against each build's own header, and Python calls the rest directly. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "exact.c"
#include "llama.h"

static char errors[1024];

void harness_log(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
    if (level == GGML_LOG_LEVEL_ERROR) strncat(errors, text, sizeof errors - strlen(errors) - 1);
}

const char *harness_errors(void) { return errors; }

void harness_start(const char *backends) {
    llama_log_set(harness_log, NULL);
    if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) ggml_backend_load_all_from_path(backends);
    llama_backend_init();
}

/* llama_supports_gpu_offload is also true of a CPU build that has RPC. */
int harness_has_gpu(void) {
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        enum ggml_backend_dev_type type = ggml_backend_dev_type(ggml_backend_dev_get(i));
        if (type != GGML_BACKEND_DEVICE_TYPE_CPU && type != GGML_BACKEND_DEVICE_TYPE_ACCEL) return 1;
    }
    return 0;
}

struct llama_model *harness_load(const char *path, int vocabulary_only, int gpu_layers, int repack,
                                 const char *architecture) {
    static ggml_backend_dev_t no_devices[] = {NULL};
    struct llama_model_params params = llama_model_default_params();
    struct llama_model_kv_override overrides[2] = {{.tag = LLAMA_KV_OVERRIDE_TYPE_STR, .key = "general.architecture"}};
    snprintf(overrides[0].val_str, sizeof overrides[0].val_str, "%s", architecture);
    if (*architecture) params.kv_overrides = overrides;
    params.vocab_only = vocabulary_only;
    params.n_gpu_layers = gpu_layers;
    if (!gpu_layers) params.devices = no_devices;
#ifdef HAS_EXTRA_BUFTS
    params.use_extra_bufts = repack;
#else
    static struct llama_model_tensor_buft_override as_in_the_file[2] = {{".*"}};
    as_in_the_file[0].buft = ggml_backend_cpu_buffer_type();
    if (!repack && !gpu_layers) params.tensor_buft_overrides = as_in_the_file;
#endif
    return llama_model_load_from_file(path, params);
}

typedef void (*route_watcher)(int32_t *values, int width, int count); /* routes.py has it */
typedef void (*value_watcher)(const float *values, int width, int count);

struct session {
    struct llama_context *context;
    struct exact exact;
    int width, pooling, is_exact;
    route_watcher watcher;
    value_watcher values;
};

/* The experts are a view of each token's whole ranking, on any device. */
static void exchange_routes(struct ggml_tensor *node, route_watcher watcher) {
    int width = node->ne[0], count = node->ne[1];
    char *ranking = malloc(ggml_nbytes(node));
    int32_t *experts = malloc(sizeof(int32_t) * width * count);
    ggml_backend_tensor_get(node, ranking, 0, ggml_nbytes(node));
    for (int i = 0; i < count; i++) memcpy(experts + i * width, ranking + i * node->nb[1], sizeof(int32_t) * width);
    watcher(experts, width, count);
    for (int i = 0; i < count; i++) memcpy(ranking + i * node->nb[1], experts + i * width, sizeof(int32_t) * width);
    ggml_backend_tensor_set(node, ranking, 0, ggml_nbytes(node));
    free(experts);
    free(ranking);
}

static void show_values(const struct ggml_tensor *node, value_watcher watcher) {
    if (node->type != GGML_TYPE_F32 || !ggml_is_contiguous(node) || !ggml_nelements(node)) return;
    float *values = malloc(ggml_nbytes(node));
    ggml_backend_tensor_get(node, values, 0, ggml_nbytes(node));
    watcher(values, node->ne[0], ggml_nrows(node));
    free(values);
}

static bool watch_node(struct ggml_tensor *node, bool before, void *data) {
    struct session *session = data;
    if (session->watcher && !strncmp(node->name, "ffn_moe_topk-", 13) && !strchr(node->name, ' ')) {
        if (!before && ggml_nelements(node)) exchange_routes(node, session->watcher);
        return true;
    }
    /* Newer builds have a second lookup, for a batch that mixes tokens with embeddings. It is not computed for ours. */
    if (session->watcher && before && node->op == GGML_OP_GET_ROWS && !strcmp(node->src[0]->name, "token_embd.weight") &&
        !strstr(node->src[1]->name, "mixed")) {
        int32_t *tokens = malloc(ggml_nbytes(node->src[1]));
        ggml_backend_tensor_get(node->src[1], tokens, 0, ggml_nbytes(node->src[1]));
        session->watcher(tokens, 0, node->src[1]->ne[0]);
        free(tokens);
    }
    bool is_wanted = session->is_exact && compute_exactly(node, before, &session->exact);
    if (session->values && !before) show_values(node, session->values);
    return is_wanted || session->values;
}

#define GENERATING -2 /* in place of a pooling type */

/* A negative `flash_attention`, and a `batch` of 0, leave the build's default. */
struct session *harness_open(struct llama_model *model, int tokens, int sequences, int batch, int threads,
                             int key_type, int value_type, int flash_attention, int exact, int by_erf,
                             int is_watched, int pooling) {
    struct session *session = calloc(1, sizeof *session);
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = tokens;
    params.n_seq_max = sequences;
    if (batch) params.n_ubatch = batch;
    params.n_threads = params.n_threads_batch = threads;
    params.type_k = key_type;
    params.type_v = value_type;
#ifdef HAS_KV_UNIFIED
    params.kv_unified = true;
#endif
#ifdef HAS_FLASH_ATTN_TYPE
    if (flash_attention >= 0) params.flash_attn_type = flash_attention;
#else
    if (flash_attention >= 0) params.flash_attn = flash_attention;
#endif
    session->is_exact = exact;
    session->exact.threads = threads;
    session->exact.by_erf = by_erf;
    if (exact || is_watched) {
        params.cb_eval = watch_node;
        params.cb_eval_user_data = session;
    }
    session->pooling = pooling;
    session->width = llama_vocab_n_tokens(llama_model_get_vocab(model));
    if (pooling != GENERATING) {
        params.embeddings = true;
        params.pooling_type = pooling;
        params.n_ubatch = tokens; /* an encoder sees a whole text at once */
        session->width = pooling == LLAMA_POOLING_TYPE_RANK ? (int)llama_model_n_cls_out(model) : llama_model_n_embd(model);
    }
    if ((session->context = llama_init_from_model(model, params))) return session;
    free(session);
    return NULL;
}

void harness_close(struct session *session) {
    llama_free(session->context);
    free(session->exact.gelu);
    free(session);
}

/* vision.c takes these three. */
struct llama_context *harness_context(struct session *session) { return session->context; }

struct exact *harness_exact(int threads) {
    struct exact *state = calloc(1, sizeof *state);
    state->threads = threads;
    return state;
}

bool harness_compute_exactly(struct ggml_tensor *node, bool before, void *state) {
    return compute_exactly(node, before, state);
}

void harness_watch_values(struct session *session, value_watcher watcher) { session->values = watcher; }

int harness_most_tokens(struct session *session) { return llama_n_ubatch(session->context); }

void harness_forget(struct session *session) {
    if (llama_get_memory(session->context)) llama_memory_clear(llama_get_memory(session->context), false);
}

static const float *output_of(struct session *session, int item, int sequence) {
    if (session->pooling == GENERATING) return llama_get_logits_ith(session->context, item);
    if (session->pooling == LLAMA_POOLING_TYPE_NONE) return llama_get_embeddings_ith(session->context, item);
    return llama_get_embeddings_seq(session->context, sequence);
}

/* Each row of `items` is a token, its position, its sequence, and whether its output is wanted. */
int harness_decode(struct session *session, int count, const int32_t (*items)[4], float *outputs,
                   route_watcher watcher) {
    session->watcher = watcher;
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    batch.n_tokens = count;
    for (int i = 0; i < count; i++) {
        batch.token[i] = items[i][0];
        batch.pos[i] = items[i][1];
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = items[i][2];
        batch.logits[i] = items[i][3] || session->pooling != GENERATING;
    }
    int status = llama_decode(session->context, batch);
    for (int i = 0; i < count && !status; i++) {
        if (!items[i][3]) continue;
        memcpy(outputs, output_of(session, i, items[i][2]), sizeof(float) * session->width);
        outputs += session->width;
    }
    session->exact.steps++;
    llama_batch_free(batch);
    return status;
}

int harness_quantize(const char *source, const char *destination, int file_type, int threads) {
    struct llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = file_type;
    params.nthread = threads;
    return llama_model_quantize(source, destination, &params);
}
