"""The planted faults in GGUF files and ONNX exports."""

import shutil

import numpy as np

from harness.engines.llama_cpp.file import read_gguf
from harness.sources.environments import Libraries
from tests.helpers import artifact_of, make_case
from tests.planted.catalogue import FAULTS, INPUTS, MODELS, Fault
from tests.planted.checkpoints import edit_json, edited_checkpoint, swap


def in_vocabulary(change):
    return lambda folder: edit_json(folder / "tokenizer.json", lambda tokenizer: change(tokenizer["model"]["vocab"]))


def wrong_end_token(folder):
    ids = {}
    in_vocabulary(ids.update)(folder)
    edit_json(folder / "tokenizer_config.json", lambda values: values.update(eos_token="<unk>"))
    for name in ("config.json", "generation_config.json"):
        if (folder / name).exists():
            edit_json(folder / name, lambda values: values.update(eos_token_id=ids["<unk>"]))


# Their `folder` edits the checkpoint, where the catalogue's edit a CTranslate2 folder.
OF_FILES = [
    Fault(
        "vocabulary",
        "two rare tokens swapped",
        "llama",
        "mismatch",
        folder=in_vocabulary(lambda v: swap(v, "▁500", "▁501")),
    ),
    Fault(
        "vocabulary",
        "a token respelled",
        "gpt2",
        "mismatch",
        folder=in_vocabulary(lambda v: v.update({"?": v.pop("▁77")})),
    ),
    Fault("vocabulary", "the wrong end token", "llama", "mismatch", folder=wrong_end_token),
]


def faults_for(models):
    """Neither engine shards, searches with beams or takes decoding options."""
    own = [x for x in FAULTS if not x.folder and x.kind != "sharding" and x.probe != "beam"]
    own = [x for x in own if not x.backend.endswith(":PenalisesRepeats")]
    return [fault for fault in (*own, *OF_FILES) if fault.model in models]


def same_content(first, second):
    def content(folder):
        if not (folder / "model.gguf").exists():
            return {x.name: x.read_bytes() for x in folder.iterdir() if x.name != "config.json"}
        file = read_gguf(folder / "model.gguf")
        metadata = {key: str(value) for key, value in file.metadata.items() if not key.startswith("general.")}
        return metadata, {name: tensor.content().tobytes() for name, tensor in file.tensors.items()}

    return content(first) == content(second)


def drop_the_last_layer(tensors):
    for name in [name for name in tensors if ".layers.1." in name]:
        del tensors[name]


async def planted_artifact(fault, variant, folder, pool, settings, *, seed=0):
    """None where the fault changes no stored byte."""
    reference = {"architecture": MODELS[fault.model], "seed": seed}
    checkpoint, path = await artifact_of(reference, variant, pool, settings)
    if fault.weights or fault.config or fault.folder:
        # llama.cpp's converter refuses a tensor that the config has no layer for.
        weights = drop_the_last_layer if "num_hidden_layers" in (fault.config or {}) else fault.weights
        edited = edited_checkpoint(checkpoint, folder / "checkpoint", weights=weights, config=fault.config)
        (fault.folder or str)(edited)
        sound, (_, path) = path, await artifact_of({"model": str(edited)}, variant, pool, settings)
        if same_content(sound, path):
            if not fault.config:
                return None
            # The file cannot hold this option, so it is the reference that gets the other value.
            reference = {"architecture": MODELS[fault.model] | fault.config, "seed": seed}
    served = {"backend": variant["backend"], "dtypes": variant["dtypes"], "path": str(path)}
    values = {"reference": reference, "inputs": INPUTS.get(fault.model, {}), "variants": {"x": served}}
    if fault.backend:
        sound = make_case("x", values).variants["x"]
        variables = Libraries().for_running(sound).variables
        served |= {"backend": fault.backend, "load": {"engine": variant["backend"]}, "env": variables}
    return make_case(fault.model, values)


def edited_gguf(source, destination, *, metadata=None, tensors=None):
    """`metadata` has values to set, and None for a key to drop. `tensors` changes the dict of their bytes in place."""
    import gguf

    reader, metadata = gguf.GGUFReader(source), metadata or {}
    name = metadata.get("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(destination, name)
    for key, field in reader.fields.items():
        value = metadata[key] if key in metadata else field.contents()
        if not key.startswith("GGUF.") and key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, field.types[0], field.types[-1] if len(field.types) > 1 else None)
    for key in metadata.keys() - reader.fields.keys():
        {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[
            type(metadata[key])
        ](key, metadata[key])
    contents = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    (tensors or id)(contents)
    types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
    for name, content in contents.items():
        writer.add_tensor(name, content, raw_dtype=types[name] if content.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return destination


def frozen_export(source, destination, name):
    """As tracing leaves it: the input is still there, and the graph goes by the shape of the ids instead."""
    import onnx

    file = shutil.copytree(source, destination) / "model.onnx"
    model, make = onnx.load(file), onnx.helper.make_node
    for node in model.graph.node:
        node.input[:] = ["frozen" if each == name else each for each in node.input]
    one = onnx.numpy_helper.from_array(np.ones(1, np.int64))
    added = [
        make("Shape", [name], ["frozen/shape"]),
        make("ConstantOfShape", ["frozen/shape"], ["frozen/ones"], value=one),
        make("Constant", [], ["frozen/axis"], value_int=1),
        make("CumSum", ["frozen/ones", "frozen/axis"], ["frozen/positions"], exclusive=1),
        make("Identity", ["frozen/positions" if name == "position_ids" else "frozen/ones"], ["frozen"]),
    ]
    for node in reversed(added):
        model.graph.node.insert(0, node)
    onnx.save(model, file)
    return destination


def edited_export(source, destination, change):
    """`change` edits the model of a one-graph export in place."""
    import onnx

    file = shutil.copytree(source, destination) / "model.onnx"
    change(model := onnx.load(file))
    onnx.save(model, file)
    return destination


def add_output(model, name, nodes):
    import onnx

    model.graph.node.extend(nodes)
    model.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))


def swap_experts(*, layer, first, second):
    """For `edited_gguf`."""

    def swap_them(tensors):
        for name in (name for name in tensors if name.startswith(f"blk.{layer}.") and "_exps." in name):
            tensors[name][[first, second]] = tensors[name][[second, first]]

    return swap_them
