"""What users put on top of an encoder's hidden states: a classifier, or an embedding's pooling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.golden.sketch import Floats

HEAD_MODULE = "task_head"  # its name in a loaded reference
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken")  # in sentence-transformers' words and order
ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
}


def pool(states: Floats) -> Floats:
    """One row for each of the poolings."""
    total = states.sum(axis=0)
    return np.array([states[0], states.max(axis=0), total / len(states), total / math.sqrt(len(states)), states[-1]])


@dataclass(frozen=True)
class Layer:
    weight: Floats
    bias: Floats
    activation: str


@dataclass(frozen=True, kw_only=True)
class Head:
    poolings: Sequence[str]
    layers: Sequence[Layer]
    labels: Sequence[str]  # none for an embedding, and one for a reranker's score
    expected: Floats  # the reference's result for each prompt
    normalizes: bool = False  # `apply` leaves that out, as cosines do not need it

    def pooled(self, pooled: Floats) -> Floats:
        """The input of its layers. Takes `pool` of each prompt's states, as `apply` does."""
        return np.hstack([pooled[:, POOLINGS.index(name)] for name in self.poolings])

    def apply(self, pooled: Floats) -> Floats:
        values: Floats = self.pooled(pooled).astype(np.float64)
        for layer in self.layers:
            values = ACTIVATIONS[layer.activation](values @ layer.weight.T + layer.bias)
        return values
