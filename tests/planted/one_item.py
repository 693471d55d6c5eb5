"""Changes one item of a sound artifact at random. Each function returns the words that name the item."""

import json
import re

import numpy as np
import safetensors.numpy

from harness.engines.llama_cpp.file import read_gguf
from tests.planted.artifacts import add_output, edited_gguf
from tests.planted.checkpoints import edit_json, edit_vocabulary, rewrite_model


def changed(value, random):
    if isinstance(value, list | dict) and value:
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = changed(value[key], random)
        return value
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return random.choice([value + 1, 2 * value + 1]) if isinstance(value, int) else 1.5 * value or 0.5
    return f"{value}x" if isinstance(value, str) else 3


def change_a_part(tensor, random):
    """Zeroes, or reverses, a run of 32 values or bytes; or all of a smaller tensor's."""
    flat, before = tensor.reshape(-1), tensor.copy()
    part = flat[random.randrange(max(len(flat) - 32, 1)) :][:32]
    part[:] = random.choice([np.zeros_like(part), part[::-1].copy()])
    if np.array_equal(tensor, before):
        part += 1


def json_key(folder, random, names):
    file = folder / random.choice([name for name in names if (folder / name).exists()])
    values = json.loads(file.read_text())
    key = random.choice([*values, "novel_key"])
    file.write_text(json.dumps(values | {key: changed(values.get(key), random)}))
    return f"{file.name}: {key}"


def config_key(folder, random):
    return json_key(folder, random, ["config.json", "generation_config.json"])


def tokenizer_key(folder, random):
    return json_key(folder, random, ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])


def tokenizer_token(folder, random):
    def respell(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["respelled"] = vocabulary.pop(random.choice(list(vocabulary)))

    edit_json(folder / "tokenizer.json", respell)
    return "tokenizer.json"


def side_file(folder, random):
    name = random.choice(["vmap.txt", "adapter.safetensors.part", "README.md", "processor_config.json"])
    (folder / name).write_text("{}")
    return name


def checkpoint_tensor(folder, random):
    tensors = {name: x.copy() for name, x in safetensors.numpy.load_file(folder / "model.safetensors").items()}
    change_a_part(tensors[name := random.choice(sorted(tensors))], random)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return name


def folder_token(folder, random):
    edit_vocabulary(folder, lambda tokens: tokens.__setitem__(random.randrange(len(tokens)), "respelled"))
    return "vocabulary"


def folder_tensor(folder, random, *, scalar=False):
    names = []

    def change(tensors):
        names.append(name := random.choice([x for x in sorted(tensors) if (tensors[x].ndim == 0) == scalar]))
        value = tensors[name]
        if scalar:
            tensors[name] = np.array(
                1 - value if value.itemsize == 1 and value < 2 else changed(value.item(), random), value.dtype
            )
        else:
            change_a_part(value, random)

    rewrite_model(folder, change)
    return names[0]


def folder_setting(folder, random):
    return folder_tensor(folder, random, scalar=True)


def in_gguf(folder, **edits):
    edited_gguf(folder / "model.gguf", folder / "edited", **edits).replace(folder / "model.gguf")


def gguf_key(folder, random, pattern="^(?!tokenizer)"):
    metadata = read_gguf(folder / "model.gguf").metadata
    novel = ["llama.attention.novel", "llama.attention.sliding_window", "tokenizer.ggml.eom_token_id"]
    key = random.choice([key for key in (*metadata, *novel) if re.search(pattern, key)])
    in_gguf(folder, metadata={key: changed(metadata.get(key, 300), random)})
    return key


def gguf_tokenizer_key(folder, random):
    return gguf_key(folder, random, "^tokenizer")


def gguf_tensor(folder, random):
    name = random.choice(sorted(read_gguf(folder / "model.gguf").tensors))
    in_gguf(folder, tensors=lambda tensors: change_a_part(tensors[name], random))
    return name


def in_export(folder, change):
    import onnx

    words = change(model := onnx.load(folder / "model.onnx"))
    onnx.save(model, folder / "model.onnx")
    return words


def export_tensor(folder, random):
    import onnx

    def change(model):
        tensor = random.choice(model.graph.initializer)
        change_a_part(values := onnx.numpy_helper.to_array(tensor).copy(), random)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        return tensor.name

    return in_export(folder, change)


def export_output(folder, random):
    import onnx

    def change(model):
        output = random.choice([*model.graph.output, None])
        if output is None:
            add_output(model, "scores", [onnx.helper.make_node("Neg", ["logits"], ["scores"])])
            return "scores"
        for node in model.graph.node:
            node.input[:] = ["before" if name == output.name else name for name in node.input]
            node.output[:] = ["before" if name == output.name else name for name in node.output]
        model.graph.node.append(onnx.helper.make_node("Neg", ["before"], [output.name]))
        return output.name

    return in_export(folder, change)


CHANGES = {
    "ctranslate2": [config_key, folder_setting, folder_token, folder_tensor, side_file],
    "llama.cpp": [gguf_key, gguf_tokenizer_key, gguf_tensor],
    "onnxruntime": [config_key, tokenizer_key, tokenizer_token, export_tensor, export_output, side_file],
    "transformers": [config_key, tokenizer_key, tokenizer_token, checkpoint_tensor, side_file],
}
