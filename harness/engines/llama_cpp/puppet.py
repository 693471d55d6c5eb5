"""Writes a puppet as a GGUF file, with the tokenizer and the chat template of another."""

from pathlib import Path

import gguf
import numpy as np

from harness.engines.llama_cpp.file import read_gguf
from harness.instances.server import puppet


def write_puppet(model: Path, destination: Path) -> None:
    metadata, writer = read_gguf(model).metadata, gguf.GGUFWriter(destination, "llama")
    for key, value in metadata.items():
        if key.startswith("tokenizer."):
            _add(writer, key, value)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_key_length(puppet.HEAD)
    writer.add_value_length(puppet.HEAD)
    writer.add_rope_dimension_count(puppet.HEAD)
    writer.add_rope_freq_base(puppet.ROPE_BASE)
    writer.add_embedding_length(puppet.WIDTH)
    writer.add_feed_forward_length(puppet.FEED_FORWARD)
    writer.add_context_length(puppet.CONTEXT)
    writer.add_layer_norm_rms_eps(puppet.EPSILON)

    weights = puppet.puppet_weights(len(metadata["tokenizer.ggml.tokens"]), interleaved=True)
    ones, zeros = np.ones(puppet.WIDTH, np.float32), np.zeros((puppet.FEED_FORWARD, puppet.WIDTH), np.float32)
    layer = {"attn_q": weights.query, "attn_k": weights.key, "attn_v": weights.value, "attn_output": weights.output}
    layer |= {"attn_norm": ones, "ffn_norm": ones, "ffn_gate": zeros, "ffn_up": zeros, "ffn_down": zeros.T.copy()}
    tensors = {"token_embd": weights.embeddings, "output_norm": ones, "output": weights.head}
    for name, tensor in (tensors | {f"blk.0.{name}": each for name, each in layer.items()}).items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add(writer: gguf.GGUFWriter, key: str, value: object) -> None:
    """llama.cpp insists on unsigned ids, and on bytes for a table of characters."""
    if isinstance(value, np.ndarray):
        value = value.tobytes() if value.itemsize == 1 else value.tolist()
    kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
    writer.add_key_value(key, value, kind)
