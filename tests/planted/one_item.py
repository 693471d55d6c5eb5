"""Changes, adds or removes one item of a sound target at random. Each function returns the words that name the item."""

import json
import re
from random import Random

import numpy as np
import safetensors.numpy

from harness.engines.llama_cpp.file import read_gguf
from tests.planted.artifacts import add_output, edited_gguf
from tests.planted.checkpoints import edit_json, edit_vocabulary, rewrite_model

# What tools and people add to each file.
ADDED = {
    "config.json": {
        "rope_scaling": {"rope_type": "dynamic", "factor": 4.0},
        "sliding_window": 1200,
        "output_multiplier": 2.0,
        "layer_norm_epsilon": 0.01,
        "novel_key": 3,
    },
    "generation_config.json": {
        "repetition_penalty": 1.3,
        "bad_words_ids": [[260]],
        "no_repeat_ngram_size": 2,
        "do_sample": True,
        "num_beams": 2,
        "min_new_tokens": 20,
    },
    "tokenizer.json": {
        "truncation": {"direction": "Right", "max_length": 1024, "strategy": "LongestFirst", "stride": 0}
    },
    "tokenizer_config.json": {"model_max_length": 512, "add_bos_token": True, "add_prefix_space": True, "novel_key": 3},
}
SIDE_FILES = {
    "vmap.txt": "{}",
    "README.md": "{}",
    "processor_config.json": "{}",
    "added_tokens.json": '{"world": 49152}',
    "special_tokens_map.json": '{"eos_token": "<|endoftext|>"}',
    "chat_template.jinja": "{{ messages[-1].content }}",
}
# Each is a text of SmolLM2's template, and what takes its place.
TEMPLATE_EDITS = [
    ("in messages %}", "in messages[-8:] %}"),
    ("in messages %}", "in messages[-100:] %}"),
    ("in messages %}", "in messages %}{# a comment #}"),
    ("message['content']", "message['content'][:9000]"),
    ("message['content']", "message['content'] | trim"),
    ("message['content']", "message['content'] | replace('Turn', 'turn')"),
    ("loop.first and ", "false and "),
    ("{% if add_generation_prompt %}", "{% if false %}"),
]
SERVER_FLAGS = [
    *("--repeat-penalty 1.05", "--presence-penalty 0.5", "--frequency-penalty 0.3", "--dry-multiplier 0.8"),
    *("--logit-bias 260-9", "--logit-bias 40000+1", "--ignore-eos", "--reverse-prompt they", "--n-predict 6"),
    *(
        "--rope-freq-base 9000",
        "--rope-freq-scale 0.98",
        "--rope-scaling yarn --rope-scale 2",
        "--yarn-attn-factor 1.1",
    ),
    *("-fa on -ctk q4_0 -ctv q4_0", "-fa on -ctk q8_0 -ctv q8_0", "-fa off", "-ub 16", "--parallel 2", "--no-repack"),
    *(
        "--no-jinja",
        "--chat-template llama2",
        "--temp 0.2",
        "--top-k 1",
        "--mirostat 2",
        "--special",
        "--no-cache-prompt",
    ),
    *("--override-kv tokenizer.ggml.add_bos_token=bool:true", "--override-kv tokenizer.ggml.pre=str:gpt-2"),
    *(
        "--override-kv tokenizer.ggml.eos_token_id=int:260",
        "--override-kv llama.attention.layer_norm_rms_epsilon=float:0.001",
    ),
    *("--chat-template-file 0", "--chat-template-file 4", "--chat-template-file 6", "--context-shift"),
]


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
    values, added = json.loads(file.read_text()), ADDED.get(file.name, {"novel_key": 3})
    key = random.choice(list(added if (how := random.choice(["changed", "added", "removed"])) == "added" else values))
    if how == "removed":
        del values[key]
    else:
        values[key] = added[key] if how == "added" else changed(values[key], random)
    file.write_text(json.dumps(values))
    return f"{file.name}: {key} {how}"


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
    if random.random() < 0.4:
        (file := random.choice(sorted(folder.glob("*config.json")))).unlink()
        return f"{file.name} removed"
    (folder / (name := random.choice(list(SIDE_FILES)))).write_text(SIDE_FILES[name])
    return f"{name} added"


def edited_template(template, edit):
    assert edit[0] in template
    return template.replace(*edit)


def template_line(folder, random):
    edit = random.choice(TEMPLATE_EDITS)
    if (folder / "model.gguf").exists():
        template = read_gguf(folder / "model.gguf").metadata["tokenizer.chat_template"]
        in_gguf(folder, metadata={"tokenizer.chat_template": edited_template(template, edit)})
    elif (file := folder / "chat_template.jinja").exists():
        file.write_text(edited_template(file.read_text(), edit))
    else:
        edit_json(
            folder / "tokenizer_config.json",
            lambda x: x.update(chat_template=edited_template(x["chat_template"], edit)),
        )
    return f"the template: {edit[1]}"


def server_flag(seed, model, scratch):
    """Seeds go through all the flags in a random order, before any comes again."""
    flags = Random(0).sample(SERVER_FLAGS, len(SERVER_FLAGS))[seed % len(SERVER_FLAGS)].split()
    if flags[0] != "--chat-template-file":
        return flags
    template = json.loads((model / "tokenizer_config.json").read_text())["chat_template"]
    (file := scratch / f"{flags[1]}.jinja").write_text(edited_template(template, TEMPLATE_EDITS[int(flags[1])]))
    return [flags[0], file]


def one_tensor(tensors, random, added):
    """Mostly changes a part of a tensor. `added` names one that the model could have, as long as a norm."""
    name, how = random.choice(sorted(tensors)), random.choice(["changed", "changed", "added", "removed"])
    if how == "added":
        norm = next(x for name, x in tensors.items() if "norm" in name)
        tensors[name := added] = np.full(norm.shape, 0.1, np.float32)
    elif how == "removed":
        del tensors[name]
    else:
        change_a_part(tensors[name], random)
    return f"{name} {how}"


def checkpoint_tensor(folder, random):
    tensors = {name: x.copy() for name, x in safetensors.numpy.load_file(folder / "model.safetensors").items()}
    item = one_tensor(tensors, random, "model.layers.0.self_attn.o_proj.bias")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return item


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
    is_removed = key in metadata and key != "general.architecture" and random.random() < 0.3
    in_gguf(folder, metadata={key: None if is_removed else changed(metadata.get(key, 300), random)})
    return f"{key} {'removed' if is_removed else 'changed' if key in metadata else 'added'}"


def gguf_tokenizer_key(folder, random):
    return gguf_key(folder, random, "^tokenizer")


def gguf_tensor(folder, random):
    items = []
    in_gguf(folder, tensors=lambda tensors: items.append(one_tensor(tensors, random, "blk.0.attn_output.bias")))
    return items[0]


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
    "llama.cpp": [gguf_key, gguf_tokenizer_key, gguf_tensor, template_line],
    "onnxruntime": [config_key, tokenizer_key, tokenizer_token, export_tensor, export_output, side_file, template_line],
    "transformers": [config_key, tokenizer_key, tokenizer_token, checkpoint_tensor, side_file, template_line],
}
