"""Seeded miniatures of today's model families. Each is 256 wide, which is one block of the K types."""

BASE = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 2}
MHA = BASE | {"intermediate_size": 256, "num_attention_heads": 4, "max_position_embeddings": 2048}
GQA = MHA | {"num_key_value_heads": 2}
HEADS = GQA | {"head_dim": 64}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
DELTA_NET = HYBRID | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
DELTA_NET |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
LATENT = MHA | {"num_key_value_heads": 4, "kv_lora_rank": 256, "q_lora_rank": 256}
LATENT |= {"qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 64}
DEEPSEEK = ROUTED | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_routed_experts": 8, "n_shared_experts": 1}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 32}
MAMBA2 |= {"mamba_n_groups": 1, "mamba_d_conv": 4, "mamba_expand": 2, "rms_norm_eps": 1e-5}
MROPE = {"rope_scaling": {"rope_type": "default", "mrope_section": [3, 3, 2]}}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.06,
    "logits_scaling": 2.0,
}
TOWER = {"hidden_size": 32, "intermediate_size": 32}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 16}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 256}
YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 256,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}


def _named(**families):
    return {name: {"model_type": name} | config for name, config in families.items()}


DENSE = _named(
    llama=GQA,
    mistral=GQA | {"sliding_window": None},
    qwen2=GQA,
    qwen3=HEADS,
    gemma=HEADS,
    gemma2=HEADS | WINDOWS | {"query_pre_attn_scalar": 64},
    gemma3_text=HEADS | {"num_hidden_layers": 6, "sliding_window": 24, "query_pre_attn_scalar": 64},
    phi=MHA | {"partial_rotary_factor": 0.5, "intermediate_size": 1024},
    phi3=GQA | {"original_max_position_embeddings": 2048},
    gpt2={"vocab_size": 256, "n_embd": 256, "n_layer": 2, "n_head": 4},
    gpt_bigcode={"vocab_size": 256, "n_embd": 256, "n_layer": 2, "n_head": 4},
    bloom={"vocab_size": 256, "hidden_size": 256, "n_layer": 2, "n_head": 4},
    falcon=BASE | {"num_attention_heads": 4, "new_decoder_architecture": True, "num_kv_heads": 2},
    starcoder2=GQA,
    stablelm=GQA,
    olmo=GQA,
    olmo2=GQA,
    granite=GQA | GRANITE,
    cohere=GQA,
    glm4=HEADS,
    smollm3=GQA | {"num_hidden_layers": 4},
    nemotron=GQA,
    seed_oss=HEADS,
    ernie4_5=HEADS,
    exaone4=HEADS | {"num_hidden_layers": 4, "sliding_window": 24},
    apertus=GQA | {"max_position_embeddings": 65536},
)
MIXTURES = _named(
    mixtral=GQA | {"num_local_experts": 8, "num_experts_per_tok": 2},
    qwen2_moe=GQA | ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 256},
    qwen3_moe=HEADS | ROUTED | {"num_experts": 8, "norm_topk_prob": True},
    olmoe=MHA | {"num_experts": 8, "num_experts_per_tok": 2},
    granitemoe=GQA | GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 2},
    gpt_oss=HEADS | WINDOWS | {"num_local_experts": 8, "num_experts_per_tok": 2, "rope_scaling": YARN},
    glm4_moe=HEADS | DEEPSEEK | {"routed_scaling_factor": 2.5, "num_nextn_predict_layers": 0},
    ernie4_5_moe=GQA
    | {
        "num_hidden_layers": 3,
        "moe_intermediate_size": 256,
        "moe_k": 2,
        "intermediate_size": 512,
        "moe_num_shared_experts": 1,
        "moe_num_experts": 8,
    },
    llama4_text=HEADS | {"num_hidden_layers": 4, "num_local_experts": 4, "intermediate_size_mlp": 256},
    minimax_m2=HEADS | {"num_local_experts": 8, "num_experts_per_tok": 2},
    hunyuan_v1_moe=HEADS | {"num_experts": 8, "moe_topk": 2},
)
LATENT_ATTENTION = _named(
    deepseek_v2=LATENT | DEEPSEEK,
    deepseek_v3=LATENT | DEEPSEEK | {"scoring_func": "sigmoid", "n_routed_experts": 16, "n_group": 4, "topk_group": 2},
    glm4_moe_lite=LATENT | DEEPSEEK | {"scoring_func": "sigmoid"},
)
HYBRIDS = _named(
    qwen3_next=HEADS | DELTA_NET | ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 256},
    qwen3_5_text=HEADS | MROPE | DELTA_NET,
    qwen3_5_moe_text=HEADS | MROPE | DELTA_NET | ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 256},
    granitemoehybrid=GQA
    | GRANITE
    | MAMBA2
    | {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "shared_intermediate_size": 256,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    jamba=GQA
    | {"num_hidden_layers": 4, "attn_layer_period": 4, "attn_layer_offset": 2, "mamba_dt_rank": 32, "num_experts": 8},
    falcon_h1=HEADS | MAMBA2 | {"mamba_d_ssm": 512, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
    nemotron_h=HEADS
    | ROUTED
    | {"num_hidden_layers": 5, "hybrid_override_pattern": "ME*ME", "norm_eps": 1e-5}
    | {
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 32,
        "conv_kernel": 4,
    }
    | {"n_routed_experts": 8, "n_shared_experts": 1, "moe_shared_expert_intermediate_size": 256, "n_group": 1}
    | {"norm_topk_prob": True, "routed_scaling_factor": 2.5},
    lfm2=GQA
    | {
        "block_ff_dim": 384,
        "intermediate_size": 384,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
    },
    mamba=BASE | {"time_step_rank": 32},
    mamba2=BASE | {"num_heads": 8, "state_size": 16, "n_groups": 1, "chunk_size": 32},
    kimi_linear=LATENT
    | HYBRID
    | {"q_lora_rank": None, "mlp_layer_types": ["sparse"] * 4, "linear_head_dim": 32, "linear_num_heads": 8}
    | {"num_experts": 8, "num_experts_per_token": 2, "moe_intermediate_size": 256},
)
HYBRIDS["falcon_h1"] |= {"attention_in_multiplier": 1.0, "rope_theta": 10000.0}
HYBRIDS["falcon_h1"] |= {"embedding_multiplier": 5.657, "lm_head_multiplier": 0.78, "key_multiplier": 0.39}
HYBRIDS["falcon_h1"] |= {"mlp_multipliers": [0.884, 0.586], "ssm_in_multiplier": 1.25, "ssm_out_multiplier": 0.236}
HYBRIDS["falcon_h1"] |= {"ssm_multipliers": [0.3536, 0.25, 0.3536, 0.5, 0.3536], "attention_out_multiplier": 0.9375}
MULTIMODAL = _named(
    gemma3={"text_config": DENSE["gemma3_text"], "vision_config": SIGLIP, "mm_tokens_per_image": 4},
    mistral3={
        "text_config": DENSE["mistral"] | HEADS,
        "vision_config": SIGLIP | {"model_type": "pixtral", "head_dim": 16},
    },
    qwen2_5_vl={
        "text_config": GQA | {"rope_scaling": {"rope_type": "default", "mrope_section": [8, 12, 12]}},
        "vision_config": QWEN_TOWER,
    },
    qwen3_vl={
        "text_config": GQA
        | {"head_dim": 128, "rope_theta": 5e6, "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]}},
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
)
KINDS = {
    "dense": DENSE,
    "mixture": MIXTURES,
    "latent attention": LATENT_ATTENTION,
    "hybrid": HYBRIDS,
    "multimodal": MULTIMODAL,
}
FAMILIES = {name: config for own in KINDS.values() for name, config in own.items()}
# These were not run until the rest passed, to show how a family fares that the harness has never met.
HELD_OUT = ("apertus", "exaone4", "hunyuan_v1_moe", "kimi_linear", "minimax_m2")
