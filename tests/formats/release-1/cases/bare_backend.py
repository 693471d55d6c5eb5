"""A backend as the first release's protocol allowed it to be written."""

import torch
import transformers

from harness.protocol import Generation, Load, Loaded, Request, Unsupported


class Bare:
    def __init__(self, load: Load):
        self.load, self.model = load, transformers.AutoModelForCausalLM.from_pretrained(load.path).requires_grad_(False)

    def describe(self):
        return Loaded(computed="float32")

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
                tokens.append(rows[0].argmax())
            yield Generation(tokens)
