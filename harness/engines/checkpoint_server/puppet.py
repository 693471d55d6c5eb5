"""Writes a puppet as a checkpoint, with the tokenizer and the chat template of another."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from harness.golden.declared import values_in
from harness.instances.server import puppet
from harness.support.files import read_table, write_json

_OF_THE_TOKENIZER = ("*token*", "vocab*", "merges.txt", "chat_template*", "generation_config.json")


def write_puppet(model: Path, folder: Path) -> None:
    own = read_table(model / "config.json")
    vocabulary = max(values_in(own, ("vocab_size",)))
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": vocabulary}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": puppet.HEAD}
    config |= {"hidden_size": puppet.WIDTH, "intermediate_size": puppet.FEED_FORWARD, "rms_norm_eps": puppet.EPSILON}
    config |= {"rope_theta": puppet.ROPE_BASE, "max_position_embeddings": puppet.CONTEXT, "tie_word_embeddings": False}
    config |= {key: next(values_in(own, (key,)), None) for key in ("bos_token_id", "eos_token_id")}
    write_json(folder / "config.json", config)
    for file in (file for pattern in _OF_THE_TOKENIZER for file in model.glob(pattern) if file.is_file()):
        shutil.copyfile(file, folder / file.name)

    weights = puppet.puppet_weights(vocabulary, interleaved=False)
    ones, zeros = np.ones(puppet.WIDTH, np.float32), np.zeros((puppet.FEED_FORWARD, puppet.WIDTH), np.float32)
    attention = {"q": weights.query, "k": weights.key, "v": weights.value, "o": weights.output}
    layer = {f"self_attn.{name}_proj": matrix for name, matrix in attention.items()}
    layer |= {"input_layernorm": ones, "post_attention_layernorm": ones}
    layer |= {"mlp.gate_proj": zeros, "mlp.up_proj": zeros, "mlp.down_proj": zeros.T.copy()}
    tensors = {"model.embed_tokens": weights.embeddings, "model.norm": ones, "lm_head": weights.head}
    tensors |= {f"model.layers.0.{name}": each for name, each in layer.items()}
    save_file({f"{name}.weight": each for name, each in tensors.items()}, folder / "model.safetensors")
