"""What a backend shows of its experts, or of its stage of a pipeline."""

from dataclasses import dataclass, field
from typing import Protocol

from harness.golden.sketch import Floats, Ids


@dataclass(frozen=True)
class ExpertLayer:
    """The experts of one layer of a mixture of experts (MoE)."""

    name: str  # the module's, in the reference
    count: int
    per_token: int
    width: int  # of their input
    scale: float  # the size of its values, as a power of 2


class Experts(Protocol):
    """A model's experts, which can be given any tokens. All ranks make the same calls."""

    def layers(self) -> list[ExpertLayer]: ...

    def run(self, layer: ExpertLayer, states: Floats, experts: Ids, weights: Floats) -> Floats:
        """For each row of states, the weighted sum of the outputs of that row's experts."""
        ...


@dataclass
class StageSeen:
    """What one stage of a pipeline did in some forward passes."""

    received: list[Floats] = field(default_factory=list)  # the input of its first layer, in each pass
    handed_on: list[Floats] = field(default_factory=list)  # what it has for the next stage's first layer
    skipped_layers: list[int] = field(default_factory=list)  # those that left the hidden states as they were
    tied: Floats | None = None  # a sum for each row of its copy of the embeddings, where the output layer is tied
