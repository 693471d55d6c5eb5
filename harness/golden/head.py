"""What users put on top of an encoder's hidden states: a classifier, or an embedding's pooling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.golden.sketch import Floats

HEAD_MODULE = "task_head"  # its name in a loaded reference
ANSWERS = "QuestionAnswering"
BY_TOKEN = ("TokenClassification", ANSWERS)  # the kinds of head that score each token, and pool nothing
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken")  # in sentence-transformers' words and order
ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
}


def as_positions(states: Any) -> Any:
    """A batch as [inputs, positions, width], in numpy or torch. A convolutional network has its width first."""
    return states.reshape(*states.shape[:2], -1).swapaxes(1, 2) if states.ndim == 4 else states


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
    poolings: Sequence[str]  # none for a head that scores each token
    layers: Sequence[Layer]
    labels: Sequence[str]  # none for an embedding, and one for a reranker's score
    expected: Floats  # the reference's result for each prompt, or for each token of the prompts
    normalizes: bool = False  # `apply` leaves that out, as cosines do not need it

    def pooled(self, pooled: Floats) -> Floats:
        """The input of its layers. Takes `pool` of each prompt's states, as `apply` does."""
        return np.hstack([pooled[:, POOLINGS.index(name)] for name in self.poolings])

    def apply(self, pooled: Floats) -> Floats:
        return self.through_layers(self.pooled(pooled))

    def on_states(self, states: Floats) -> Floats:
        """For one input: one row, or one for each token."""
        return self.apply(pool(states)[None]) if self.poolings else self.through_layers(states)

    def through_layers(self, inputs: Floats) -> Floats:
        values: Floats = inputs.astype(np.float64)
        for layer in self.layers:
            values = ACTIVATIONS[layer.activation](values @ layer.weight.T + layer.bias)
        return values
