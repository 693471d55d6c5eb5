"""Faults in a Hugging Face checkpoint, and in a folder converted from one."""

import json
import shutil

import numpy as np
import safetensors.numpy

from harness.folder import read_folder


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
