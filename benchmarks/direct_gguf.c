/* direct_gguf MODEL ID...   writes llama.cpp's logits for each id to stdout, as float32. */
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

int main(int count, char **arguments) {
    int tokens = count - 2;
    ggml_backend_load_all();
    struct llama_model *model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = tokens + 256;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = model ? llama_init_from_model(model, params) : NULL;
    struct llama_batch batch = llama_batch_init(tokens, 0, 1);
    for (int i = batch.n_tokens = 0; i < tokens; i = ++batch.n_tokens) {
        batch.token[i] = atoi(arguments[i + 2]);
        batch.pos[i] = i;
        batch.seq_id[i][0] = 0;
        batch.n_seq_id[i] = batch.logits[i] = 1;
    }
    if (!context || llama_decode(context, batch)) return 1;
    for (int i = 0; i < tokens; i++)
        fwrite(llama_get_logits_ith(context, i), sizeof(float), llama_vocab_n_tokens(llama_model_get_vocab(model)), stdout);
    return 0;
}
