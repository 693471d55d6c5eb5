/* The calls of libmtmd that take its structs, compiled against each build's own headers as binding.c is. */
#include <stdlib.h>
#include <string.h>

#include "mtmd-helper.h"
#include "mtmd.h"

/* It may change the values, which the graph then takes. */
typedef void (*pixel_watcher)(float *values, int width, int height, int planes);

struct tower {
    mtmd_context *context;
    ggml_backend_sched_eval_callback compute_exactly; /* or NULL, for ggml's own kernels */
    void *exact;
    pixel_watcher watcher; /* until it has seen the pixels */
    int computes;
    enum ggml_op op; /* of the node that is passed over */
};

/* libmtmd has no getter for the pixels. They are the input of its graph, which a GPU gets a copy of. */
static void show_pixels(struct tower *tower, const struct ggml_tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC && tower->watcher; i++) {
        struct ggml_tensor *input = node->src[i];
        if (!input || !strstr(input->name, "inp_raw")) continue;
        float *values = malloc(ggml_nbytes(input));
        ggml_backend_tensor_get(input, values, 0, ggml_nbytes(input));
        tower->watcher(values, input->ne[0], input->ne[1], input->ne[2] * input->ne[3]);
        ggml_backend_tensor_set(input, values, 0, ggml_nbytes(input));
        free(values);
        tower->watcher = NULL;
    }
}

static bool watch_node(struct ggml_tensor *node, bool before, void *data) {
    struct tower *tower = data;
    bool wants_pixels = tower->watcher;
    if (before) show_pixels(tower, node);
    if (!tower->computes) { /* refusing a node would end only its split of the graph, so each is passed over */
        if (before) tower->op = node->op;
        node->op = before ? GGML_OP_NONE : tower->op;
        return true;
    }
    bool is_wanted = tower->compute_exactly && tower->compute_exactly(node, before, tower->exact);
    return is_wanted || wants_pixels || !before;
}

struct tower *tower_open(const char *path, const struct llama_model *model, int threads, int on_gpu,
                         int flash_attention, ggml_backend_sched_eval_callback compute_exactly, void *exact,
                         ggml_log_callback log) {
    struct tower *tower = calloc(1, sizeof *tower);
    struct mtmd_context_params params = mtmd_context_params_default();
    *tower = (struct tower){.compute_exactly = compute_exactly, .exact = exact};
    params.use_gpu = on_gpu;
    params.n_threads = threads;
    params.print_timings = params.warmup = false;
    if (flash_attention >= 0) params.flash_attn_type = flash_attention;
    params.cb_eval = watch_node;
    params.cb_eval_user_data = tower;
    mtmd_helper_log_set(log, NULL);
    if ((tower->context = mtmd_init_from_file(path, model, params))) return tower;
    free(tower);
    return NULL;
}

int tower_tokenize(struct tower *tower, mtmd_input_chunks *chunks, const char *text, int adds_special_tokens,
                   const mtmd_bitmap **images, size_t count) {
    mtmd_input_text input = {.text = text, .add_special = adds_special_tokens, .parse_special = true};
#ifdef HAS_TEXT_LENGTH
    input.text_len = strlen(text);
#endif
    return mtmd_tokenize(tower->context, chunks, &input, images, count);
}

/* Without `computes` it only shows the pixels. Returns the embeddings, or NULL. */
const float *tower_encode(struct tower *tower, const mtmd_input_chunk *chunk, pixel_watcher watcher, int computes) {
    tower->watcher = watcher;
    tower->computes = computes;
    return mtmd_encode_chunk(tower->context, chunk) ? NULL : mtmd_get_output_embd(tower->context);
}

/* Returns the position after the image, or a negative number. */
int tower_decode(struct tower *tower, struct llama_context *context, const mtmd_input_chunk *chunk,
                 float *embeddings, int position) {
    llama_pos after;
    int status = mtmd_helper_decode_image_chunk(tower->context, context, chunk, embeddings, position, 0,
                                                llama_n_batch(context), &after
#ifdef HAS_DECODE_CALLBACK
                                                , NULL, NULL
#endif
    );
    return status ? -1 : after;
}
