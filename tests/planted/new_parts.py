"""For each family, a fault in the part that is new to it: a tensor of its checkpoint, or a key of its GGUF file."""

import re

from tests.helpers import artifact_of
from tests.planted.artifacts import edited_gguf
from tests.planted.checkpoints import edited_checkpoint

# The last tensor of the checkpoint that has this in its name is scaled by 1.05.
TENSORS = {
    "llama": "k_proj.weight",
    "mistral": "v_proj.weight",
    "qwen2": "k_proj.bias",
    "qwen3": "q_norm",
    "gemma": "input_layernorm",
    "phi": "dense.bias",
    "phi3": "qkv_proj",
    "gpt2": "c_attn.weight",
    "gpt_bigcode": "c_attn.bias",
    "bloom": "query_key_value.weight",
    "falcon": "query_key_value.weight",
    "starcoder2": "c_fc.bias",
    "olmo": "q_proj",
    "olmo2": "post_feedforward_layernorm",
    "glm4": "post_mlp_layernorm",
    "smollm3": "q_proj",
    "nemotron": "input_layernorm.weight",
    "seed_oss": "q_proj.bias",
    "ernie4_5": "k_proj",
    "exaone4": "q_norm",
    "apertus": "alpha_p",
    "mixtral": "experts.5.w3",
    "qwen2_moe": "shared_expert_gate",
    "qwen3_moe": "experts.2.down_proj",
    "olmoe": "mlp.gate.weight",
    "granitemoe": "input_linear",
    "gpt_oss": "sinks",
    "glm4_moe": "e_score_correction_bias",
    "ernie4_5_moe": "shared_experts.up_proj",
    "llama4_text": "experts.gate_up_proj",
    "minimax_m2": "e_score_correction_bias",
    "hunyuan_v1_moe": "shared_mlp.up_proj",
    "deepseek_v2": "kv_b_proj",
    "glm4_moe_lite": "kv_a_proj",
    "qwen3_next": "in_proj_qkvz",
    "qwen3_5_text": "A_log",
    "qwen3_5_moe_text": "linear_attn.out_proj",
    "granitemoehybrid": "mamba.D",
    "jamba": "A_log",
    "falcon_h1": "mamba.in_proj",
    "nemotron_h": "conv1d.weight",
    "lfm2": "conv.conv",
    "mamba": "dt_proj.weight",
    "mamba2": "dt_bias",
    "kimi_linear": "A_log",
    "gemma3": "language_model.*k_norm",
    "mistral3": "language_model.*q_proj",
}
KEYS = {
    "gemma2": {"gemma2.attn_logit_softcapping": 30.0},
    "gemma3_text": {"gemma3.attention.sliding_window": 23},
    "stablelm": {"stablelm.rope.dimension_count": 32},
    "granite": {"granite.residual_scale": 0.225},
    "cohere": {"command-r.logit_scale": 0.063},
    "deepseek_v3": {"deepseek2.expert_group_used_count": 3},
    "qwen2_5_vl": {"qwen2vl.rope.dimension_sections": [8, 4, 4, 16]},
    "qwen3_vl": {"qwen3vl.rope.dimension_sections": [8, 8, 8, 40]},
}


def description(family):
    if family in KEYS:
        ((key, value),) = KEYS[family].items()
        return f"`{key.partition('.')[2]}` is {value}"
    return f"`{TENSORS[family].replace('.*', '…')}` × 1.05"


async def with_a_fault(family, checkpoint, sound, variant, folder, pool, settings, libraries=None):
    """Takes the family's checkpoint and its sound file."""
    if family in KEYS:
        return edited_gguf(sound / "model.gguf", folder / "model.gguf", metadata=KEYS[family])

    def scale(tensors):
        name = max(name for name in tensors if re.search(TENSORS[family], name))
        tensors[name] = tensors[name] * 1.05

    edited = edited_checkpoint(checkpoint, folder / "checkpoint", weights=scale)
    return (await artifact_of({"model": str(edited)}, variant, pool, settings, libraries))[1]
