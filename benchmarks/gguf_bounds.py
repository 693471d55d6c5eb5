"""How near ggml's quantizers bring trained tensors to the bounds of their types.

python -m benchmarks.gguf_bounds      writes its table into docs/figures.md
"""

from collections.abc import Iterator

import numpy as np
import torch
import transformers

from benchmarks.common import bind_llama_cpp, publish, table
from harness.engines.llama_cpp import tensor_types
from harness.reference.weights import ModelWeights
from harness.weights.comparison import TensorComparison
from harness.weights.judge import row_limit, slope_limit
from harness.weights.measures import compare_by_value
from harness.weights.source import Tensor
from tests.helpers import tensor_of
from tests.models import SMOLLM2

MODELS = {SMOLLM2["repo_id"]: SMOLLM2["revision"], "distilbert/distilgpt2": "main", "openai-community/gpt2": "main"}
TYPES = ("Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "MXFP4", "Q3_K", "Q2_K")
ROWS = 256  # of each matrix, spread evenly: the searching quantizers are slow


def matrices() -> Iterator[np.ndarray]:
    for name, revision in MODELS.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
        for tensor in dict.fromkeys(ModelWeights(model).tensors.values()):
            if tensor.width:
                yield np.ascontiguousarray(tensor.read(slice(None, None, max(1, tensor.rows // ROWS))))


def measured(rows: np.ndarray, kind: str) -> TensorComparison:
    values = tensor_types.GgmlType(kind).rounded(rows)
    # As a mixed tensor, it is held to its bounds alone, and not quantized again.
    stored = Tensor(
        name="", shape=rows.shape, type=tensor_types.GgmlType(kind, calibrated=True), read=values.__getitem__
    )
    return compare_by_value("", stored, tensor_of(rows))


def main() -> None:
    bind_llama_cpp()
    tensors, lines = list(matrices()), []
    for kind in TYPES:
        found = [measured(rows, kind) for rows in tensors if rows.shape[1] % tensor_types.block_of(kind) == 0]
        bound = tensor_types.GgmlType(kind).bound
        error, row = max(x.error for x in found), max(x.worst_row_error for x in found)
        slope = max(abs(x.slope - 1) / slope_limit(x.residual, x.size) for x in found)
        lines.append(
            [kind, len(found), f"{error:.3f} / {bound}", f"{row:.3f} / {row_limit(bound):.3g}", f"{slope:.0%}"]
        )
    header = ["Type", "Tensors", "Largest error / bound", "Worst row / bound", "Slope's share of its bound"]
    print(text := table(header, lines))
    publish("figures.md", "bounds", text)


if __name__ == "__main__":
    main()
