/* The calls of llama.h that take its parameter structs, whose layout changes from build to build.
 * This file is compiled against each build's own header, and Python calls the rest directly. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

static char errors[1024];

static void keep_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
    if (level == GGML_LOG_LEVEL_ERROR) strncat(errors, text, sizeof errors - strlen(errors) - 1);
}

const char *harness_errors(void) { return errors; }

void harness_start(const char *libraries) {
    llama_log_set(keep_errors, NULL);
    if (!ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)) ggml_backend_load_all_from_path(libraries);
    llama_backend_init();
}

struct llama_model *harness_load(const char *path, int vocabulary_only, int gpu_layers) {
    static ggml_backend_dev_t no_devices[] = {NULL};
    struct llama_model_params params = llama_model_default_params();
    params.vocab_only = vocabulary_only;
    params.n_gpu_layers = gpu_layers;
    if (!gpu_layers) params.devices = no_devices;
    return llama_model_load_from_file(path, params);
}

/* ggml's GELU is a float16 table, which alone moves logits by 1e-3. In exact settings it is computed again:
 * by tanh, as the table is, but by erf for an encoder, whose references have that where ggml has only the table. */
struct gelu_state {
    int steps, seen, by_erf;
    float *input;
};

static int is_gelu(const struct ggml_tensor *node) {
#ifdef HAS_GLU
    if (node->op == GGML_OP_GLU) return ggml_get_glu_op(node) == GGML_GLU_OP_GEGLU && node->src[1];
#endif
    return node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == GGML_UNARY_OP_GELU;
}

static float *row_of(const struct ggml_tensor *tensor, int64_t row) {
    int64_t second = row % tensor->ne[1], third = row / tensor->ne[1];
    return (float *)((char *)tensor->data + second * tensor->nb[1] + third * tensor->nb[2]);
}

static bool exact_gelu(struct ggml_tensor *node, bool before, void *data) {
    struct gelu_state *state = data;
    /* Asking to see every node makes each question come just before its node, which may overwrite its input. */
    if (!is_gelu(node) || node->type != GGML_TYPE_F32) return !before || state->seen || !state->steps;
    int64_t width = node->ne[0], rows = ggml_nrows(node);
    if (before) {
        state->seen = 1;
        state->input = realloc(state->input, sizeof(float) * (width * rows + 1));
    }
    for (int64_t row = 0; row < rows; row++) {
        float *kept = state->input + row * width;
        if (!before) {
            memcpy(row_of(node, row), kept, sizeof(float) * width);
            continue;
        }
        const float *input = row_of(node->src[0], row), *gate = node->src[1] ? row_of(node->src[1], row) : NULL;
        for (int64_t i = 0; i < width; i++) {
            double x = input[i];
            double share = state->by_erf ? (1 + erf(x * M_SQRT1_2)) / 2
                                         : 1 / (1 + exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)));
            kept[i] = x * share * (gate ? gate[i] : 1);
        }
    }
    return true;
}

struct session {
    struct llama_context *context;
    struct gelu_state gelu;
    int width, pooling;
};

#define GENERATING -2 /* in place of a pooling type */

/* A negative `flash_attention`, and a `batch` of 0, leave the build's default. */
struct session *harness_open(struct llama_model *model, int tokens, int sequences, int batch, int threads,
                             int key_type, int value_type, int flash_attention, int exact, int pooling) {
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
    if (exact) {
        params.cb_eval = exact_gelu;
        params.cb_eval_user_data = &session->gelu;
    }
    session->pooling = pooling;
    session->width = llama_vocab_n_tokens(llama_model_get_vocab(model));
    if (pooling != GENERATING) {
        params.embeddings = session->gelu.by_erf = true;
        params.pooling_type = pooling;
        params.n_ubatch = tokens; /* an encoder sees a whole text at once */
        session->width = llama_model_n_embd(model);
    }
    if ((session->context = llama_init_from_model(model, params))) return session;
    free(session);
    return NULL;
}

void harness_close(struct session *session) {
    llama_free(session->context);
    free(session->gelu.input);
    free(session);
}

void harness_forget(struct session *session) {
    if (llama_get_memory(session->context)) llama_memory_clear(llama_get_memory(session->context), false);
}

static const float *output_of(struct session *session, int item, int sequence) {
    if (session->pooling == GENERATING) return llama_get_logits_ith(session->context, item);
    if (session->pooling == LLAMA_POOLING_TYPE_NONE) return llama_get_embeddings_ith(session->context, item);
    return llama_get_embeddings_seq(session->context, sequence);
}

/* Each row of `items` is a token, its position, its sequence, and whether its output is wanted. */
int harness_decode(struct session *session, int count, const int32_t (*items)[4], float *outputs) {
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
    session->gelu.steps++;
    llama_batch_free(batch);
    return status;
}

int harness_quantize(const char *source, const char *destination, int file_type, int threads) {
    struct llama_model_quantize_params params = llama_model_quantize_default_params();
    params.ftype = file_type;
    params.nthread = threads;
    params.allow_requantize = true;
    return llama_model_quantize(source, destination, &params);
}
