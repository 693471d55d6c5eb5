"""Small seeded architectures."""

LLAMA = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "attention_bias": True,
}
MIXTURE = LLAMA | {"model_type": "qwen3_moe", "attention_bias": False, "head_dim": 16}
MIXTURE |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
T5 = {
    "model_type": "t5",
    "vocab_size": 512,
    "d_model": 64,
    "d_ff": 128,
    "d_kv": 16,
    "num_heads": 4,
    "num_layers": 2,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 512, "n_embd": 64, "n_layer": 2, "n_head": 4}
BERT = {
    "model_type": "bert",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
SEQ2SEQ = {"vocab_size": 512, "d_model": 64} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
}
BART = SEQ2SEQ | {"model_type": "bart"}
M2M = SEQ2SEQ | {"model_type": "m2m_100"}
WHISPER = SEQ2SEQ | {"model_type": "whisper", "max_source_positions": 200}

MINILM = "sentence-transformers/all-MiniLM-L6-v2"  # for its WordPiece, and as an embedder on a server
# A published tokenizer and chat template, at the shipped case's revision.
SMOLLM2 = {"repo_id": "HuggingFaceTB/SmolLM2-135M-Instruct", "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac"}
