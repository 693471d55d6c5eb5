"""An engine that `harness/` knows nothing of: GPT-2 in numpy, from one .npz file that may have 5-bit matrices."""

import json
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy

from harness.artifact import Artifact
from harness.engine import Converter, Engine, Installation, OneProcess
from harness.protocol import Generation, Loaded, Unsupported
from harness.support.errors import HarnessError
from harness.weights.source import Tensor, WeightSource
from harness.weights.types import FLOAT32, TensorType


class Int5(TensorType):
    """Steps from -15 to 15, with a scale for each output."""

    name, bound = "int5", 0.08

    def quantized(self, rows):
        scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(15)
        return np.rint(rows / scales).astype(np.int8), scales

    def rounded(self, rows):
        return np.multiply(*self.quantized(rows))


def convert(source, destination, options):
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] != "gpt2":
        raise Unsupported("Numpy GPT converts only GPT-2")
    tensors = {}
    for name, tensor in safetensors.numpy.load_file(source / "model.safetensors").items():
        name = name.removeprefix("transformer.")
        tensors[name] = tensor.T if ".c_" in name else tensor  # one row for each output
        if options.get("int5") and ".c_" in name and tensor.ndim == 2:
            tensors[name], tensors[f"{name}.scales"] = Int5().quantized(tensor.T)
    destination.mkdir()
    np.savez(destination / "gpt.npz", heads=config["n_head"], **tensors)


class NpzWeights(WeightSource):
    def __init__(self, path):
        with np.load(Path(path, "gpt.npz")) as file:
            self.stored = dict(file)
        self.arrays = {name: x * self.stored.get(f"{name}.scales", 1) for name, x in self.stored.items()}

    @cached_property
    def tensors(self):
        return {
            name: Tensor(name=name, shape=x.shape, type=self._type(name), read=x.__getitem__)
            for name, x in self.arrays.items()
            if name.endswith(("weight", "bias"))
        }

    def _type(self, name):
        return Int5() if f"{name}.scales" in self.stored else FLOAT32


class NpzModel(Artifact):
    has_own_rounding = True

    def __init__(self, path):
        if not (path / "gpt.npz").is_file():
            raise HarnessError(f"{path} has no gpt.npz.")
        self.path = path

    def weights(self):
        return NpzWeights(self.path)


class NumpyGpt:
    def __init__(self, load):
        self.source, self.end_ids = NpzWeights(load.path), load.end_ids
        self.weights = self.source.arrays

    def describe(self):
        return Loaded(computed="float32", stored=sorted({x.type.name for x in self.source.tensors.values()}))

    def logits(self, requests, mode):
        return [self.forward([*x.prompt, *x.target[:-1]])[len(x.prompt) - 1 :] for x in requests]

    def generate(self, prompts, search):
        if search.beams > 1:
            raise Unsupported("it has no beam search")
        ends, outputs = self.end_ids if search.end_id is None else [search.end_id], []
        for prompt in prompts:
            tokens = []
            while len(tokens) < search.max_new_tokens and not (tokens and tokens[-1] in ends):
                tokens.append(int(self.forward([*prompt, *tokens])[-1].argmax()))
            outputs.append(Generation(tokens))
        return outputs

    def forward(self, ids):
        x = self.weights["wte.weight"][ids] + self.weights["wpe.weight"][: len(ids)]
        for layer in (name.removesuffix("ln_1.bias") for name in sorted(self.weights) if name.endswith("ln_1.bias")):
            x = x + self.linear(f"{layer}attn.c_proj", self.attend(layer, self.norm(f"{layer}ln_1", x)))
            inner = self.linear(f"{layer}mlp.c_fc", self.norm(f"{layer}ln_2", x))
            inner = inner / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (inner + 0.044715 * inner**3)))
            x = x + self.linear(f"{layer}mlp.c_proj", inner)
        return self.norm("ln_f", x) @ self.weights["wte.weight"].T

    def attend(self, layer, x):
        fused = self.linear(f"{layer}attn.c_attn", x).reshape(len(x), 3, int(self.weights["heads"]), -1)
        queries, keys, values = fused.transpose(1, 2, 0, 3)
        scores = queries @ keys.transpose(0, 2, 1) / queries.shape[-1] ** 0.5
        shares = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        return (shares / shares.sum(-1, keepdims=True) @ values).transpose(1, 0, 2).reshape(x.shape)

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        scaled = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return scaled * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


class NumpyConverter(Converter):
    function = f"{__name__}:convert"


class NumpyInstallation(Installation):
    def known_faults(self, version):
        yield f"Numpy GPT on numpy {version} ignores the activation."


class NumpyEngine(Engine):
    title = "Numpy GPT"
    tasks = ("decoder",)
    backend = f"{__name__}:NumpyGpt"
    converter = NumpyConverter()
    sharding = OneProcess(title)
    installation = NumpyInstallation("numpy")

    def recognises(self, path):
        return (path / "gpt.npz").is_file()

    def open(self, path, options):
        return NpzModel(path)
