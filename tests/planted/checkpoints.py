"""Faults in a Hugging Face checkpoint, and in a folder converted from one."""

import json
import shutil
import struct

import numpy as np
import safetensors.numpy
from huggingface_hub import snapshot_download

from harness.engines.ctranslate2.folder import read_folder
from harness.golden import stream
from tests.models import SMOLLM2


def edited_checkpoint(source, destination, *, weights=None, config=None):
    """`weights` changes the dict of tensors in place; `config` has values to set."""
    shutil.copytree(source, destination)
    if weights:
        tensors = {k: v.copy() for k, v in safetensors.numpy.load_file(source / "model.safetensors").items()}
        weights(tensors)
        tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        safetensors.numpy.save_file(tensors, destination / "model.safetensors", metadata={"format": "pt"})
    if config:
        edit_json(destination / "config.json", lambda values: values.update(config))
    return destination


def with_experts_apart(seeded, destination):
    """A seeded mixture with a tensor for each expert's matrix, as checkpoints are published."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(seeded, destination, ignore=shutil.ignore_patterns("model*"))
    tensors = {}
    for name, tensor in (pair for file in seeded.glob("*.safetensors") for pair in load_file(file).items()):
        stem, _, kind = name.partition(".experts.")
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(kind)
        for number, expert in enumerate(tensor) if parts else ():
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{stem}.experts.{number}.{part}.weight"] = matrix.clone()
        tensors |= {} if parts else {name: tensor}
    save_file(tensors, destination / "model.safetensors", metadata={"format": "pt"})
    return destination


def with_mxfp4_experts(seeded, destination):
    """A seeded gpt-oss whose experts are packed, as it is published."""

    def pack(tensors):
        random = np.random.default_rng(0)
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = random.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
            tensors[f"{name}_scales"] = random.integers(121, 124, size=(experts, outputs, inputs // 32), dtype=np.uint8)

    return edited_checkpoint(
        seeded, destination, weights=pack, config={"quantization_config": {"quant_method": "mxfp4"}}
    )


def with_a_real_tokenizer(seeded, destination):
    """A seeded decoder of 49,152 tokens, as a chat model with SmolLM2's tokenizer and template."""
    small = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    published = snapshot_download(**SMOLLM2, allow_patterns=small)
    config = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "max_position_embeddings": 8192}
    model = edited_checkpoint(seeded, destination, config=config)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    for name in small:
        shutil.copyfile(f"{published}/{name}", model / name)
    return model


def with_a_template(model, destination, change):
    """`change` takes the chat template's text, and gives another."""
    shutil.copytree(model, destination)
    edit_json(destination / "tokenizer_config.json", lambda x: x.update(chat_template=change(x["chat_template"])))
    return destination


def as_embedder(encoder, destination):
    """With sentence-transformers' modules: the mean of the tokens, normalized."""
    model, modules = (
        edited_checkpoint(encoder, destination),
        {"": "Transformer", "1_Pooling": "Pooling", "2_N": "Normalize"},
    )
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules.items()]
    (model / "modules.json").write_text(json.dumps(listed))
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true}')
    return model


def with_adapter(share, endings=("_proj.weight",)):
    """Merges an adapter of rank 8 that moves each of these matrices by that share of its norm."""

    def merge(tensors):
        for name in (name for name in tensors if name.endswith(endings)):
            rows, width = tensors[name].shape
            change = stream.normal(f"{name}/b", (rows, 8)) @ stream.normal(f"{name}/a", (8, width))
            tensors[name] += (change * share * np.linalg.norm(tensors[name]) / np.linalg.norm(change)).astype(
                np.float32
            )

    return merge


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def edit_vocabulary(folder, change):
    (path,) = folder.glob("*vocabulary.json")
    edit_json(path, change)


def tensor_in(folder, name):
    """A converted tensor, mapped so that what is written to it lands in model.bin."""
    tensor = read_folder(folder).tensors[name]
    return np.memmap(folder / "model.bin", tensor.dtype, "r+", tensor.offset, tensor.shape or (1,))


def plant_nan(folder):
    tensor_in(folder, "encoder/layer_0/ffn/linear_0/weight")[0, 0] = np.nan


def swap(values, first, second):
    values[first], values[second] = values[second], values[first]


def split_vocabulary(folder, change_source=lambda tokens: None):
    """As a translator with a vocabulary for each side has them."""
    shared = folder / "shared_vocabulary.json"
    shutil.copy(shared, folder / "target_vocabulary.json")
    edit_json(shared.rename(folder / "source_vocabulary.json"), change_source)


def rewrite_model(folder, change, version=6):
    """`change` edits model.bin's tensors, as a dict of arrays."""
    old, content = read_folder(folder), (folder / "model.bin").read_bytes()
    tensors = {name: np.array(old.content(name)).view(x.dtype).reshape(x.shape) for name, x in old.tensors.items()}
    change(tensors)

    def text(value):
        return struct.pack("<H", len(value) + 1) + value.encode() + b"\0"

    spec = len(text(old.spec))
    parts = [struct.pack("<I", version), content[4 : 8 + spec], struct.pack("<I", len(tensors))]
    for name, tensor in sorted(tensors.items()):
        dtype = ("float32", "int8", "int16", "int32", "float16").index(tensor.dtype.name)
        layout = struct.pack(f"<B{tensor.ndim}IBI", tensor.ndim, *tensor.shape, dtype, tensor.nbytes)
        parts += [text(name), layout, tensor.tobytes()]
    aliases = content[max(x.offset + x.size for x in old.tensors.values()) :]
    (folder / "model.bin").write_bytes(b"".join(parts) + aliases)


def quantize(tensors, name):
    scale = 127 / np.abs(tensors[name]).max(axis=1)
    tensors |= {name: np.rint(tensors[name] * scale[:, None]).astype(np.int8), f"{name}_scale": scale}
