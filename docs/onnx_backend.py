"""A backend for a decoder that was exported to ONNX without a cache.

The variant's `path` is a folder with a model.onnx that takes `input_ids` and gives `logits`.
"""

from pathlib import Path

import numpy as np
import onnxruntime

from harness.protocol import Generation, Loaded, Unsupported


class OnnxDecoder:
    def __init__(self, load):
        if load.task != "decoder" or load.dtype != "float32":
            raise Unsupported("this backend runs decoders, in float32")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = load.threads
        self.session = onnxruntime.InferenceSession(Path(load.path, "model.onnx"), options, ["CPUExecutionProvider"])
        self.end_ids = load.end_ids

    @staticmethod
    def lacks_cuda():
        return "this backend uses the CPU provider"

    def describe(self):
        return Loaded(computed="float32", concurrent=True)

    def logits(self, requests, mode):
        rows = self.forward([[*request.prompt, *request.target[:-1]] for request in requests])
        for request, row in zip(requests, rows, strict=True):
            yield row[len(request.prompt) - 1 :]

    def generate(self, prompts, search):
        if search.beams > 1:
            raise Unsupported("this backend has no beam search")
        ends = self.end_ids if search.end_id is None else [search.end_id]
        return [Generation(self.greedy(prompt, search.max_new_tokens, ends)) for prompt in prompts]

    def greedy(self, prompt, limit, ends):
        tokens = []
        while len(tokens) < limit and not (tokens and tokens[-1] in ends):
            (logits,) = self.forward([[*prompt, *tokens]])
            tokens.append(int(logits[-1].argmax()))
        return tokens

    def forward(self, rows):
        # Padding on the right needs no mask: no earlier position attends to it.
        ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row
        (logits,) = self.session.run(["logits"], {"input_ids": ids})
        return [each[: len(row)] for each, row in zip(logits, rows, strict=True)]
