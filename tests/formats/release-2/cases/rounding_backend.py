"""A backend that uses what the second release added to the protocol: a precision of its own, and more of `Loaded`."""

import numpy as np
import torch
import transformers

from harness.protocol import Generation, Load, Loaded, Precision, Request, Unsupported


def six_bits(values):
    step = np.abs(values).max(axis=-1, keepdims=True) / 31
    return np.round(values / np.where(step > 0, step, 1)) * step


class SixBits:
    precisions = [
        Precision(name="int6", round_weights=lambda name, x: six_bits(x) if name.endswith("proj.weight") else x)
    ]

    def __init__(self, load: Load):
        self.load, self.model = load, transformers.AutoModelForCausalLM.from_pretrained(load.path).requires_grad_(False)
        for name, weight in self.model.named_parameters():
            weight.data = torch.tensor(self.precisions[0].round_weights(name, weight.numpy()))

    @staticmethod
    def lacks_cuda():
        return "it computes on the CPU"

    def describe(self):
        ids = transformers.AutoTokenizer.from_pretrained(self.load.path).get_vocab()
        return Loaded(
            computed="float32",
            stored=["int6"],
            vocabulary=sorted(ids, key=ids.get),
            end_ids=self.load.end_ids,
            defects=self.load.options.get("defects", []),
        )

    def logits(self, requests, mode):
        for x in requests:
            yield self.model(torch.tensor([[*x.prompt, *x.target[:-1]]])).logits[0, len(x.prompt) - 1 :].numpy()

    def generate(self, prompts, search):
        if search.beams > 1:
            raise Unsupported("no beams")
        ends = self.load.end_ids if search.end_id is None else [search.end_id]
        for prompt in prompts:
            tokens = []
            while len(tokens) < search.max_new_tokens and not (tokens and tokens[-1] in ends):
                (rows,) = self.logits([Request([*prompt, *tokens], [0])], "forward")
                tokens.append(int(rows[0].argmax()))
            yield Generation(tokens)

    def close(self):
        del self.model
