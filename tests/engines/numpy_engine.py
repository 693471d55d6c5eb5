"""A third engine: GPT-2 in numpy, from one .npz file. Nothing in `harness/` knows of it."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from harness.engine import Engine
from harness.protocol import Generation, Loaded, Unsupported
from harness.support.errors import HarnessError
from harness.wire.shape import LIGHT_PROCESS, Needs


class NumpyEngine(Engine):
    title = "Numpy GPT"
    package = "numpy"
    backend = f"{__name__}:NumpyGpt"
    converter = f"{__name__}:convert"
    needs_torch = False

    def recognises(self, path):
        return (path / "gpt.npz").is_file()

    def check_artifact(self, path):
        if not self.recognises(path):
            raise HarnessError(f"{path} has no gpt.npz.")

    def non_finite(self, path):
        with np.load(path / "gpt.npz") as tensors:
            return {name: count for name, x in tensors.items() if (count := int((~np.isfinite(x)).sum()))}

    def obstacle(self, shape, variant, ranks):
        return "Numpy GPT runs on one rank"

    def needs(self, shape, variant, dtype, ranks, device):
        return Needs(LIGHT_PROCESS + 4 * shape.parameters)

    def known_faults(self, version):
        yield f"Numpy GPT on numpy {version} ignores the activation."


def convert(source, destination, options):
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] != "gpt2":
        raise Unsupported("Numpy GPT converts only GPT-2")
    destination.mkdir()
    tensors = safetensors.numpy.load_file(source / "model.safetensors")
    np.savez(destination / "gpt.npz", heads=config["n_head"], **tensors)


class NumpyGpt:
    def __init__(self, load):
        with np.load(Path(load.path, "gpt.npz")) as file:
            self.weights = {name.removeprefix("transformer."): tensor for name, tensor in file.items()}
        self.end_ids = load.end_ids

    def describe(self):
        return Loaded(computed="float32", concurrent=True)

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
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        scaled = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return scaled * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]
