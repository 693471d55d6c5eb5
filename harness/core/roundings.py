"""The ways to round the reference that a golden does not have, as a step is told them."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any


@dataclass(frozen=True)
class Address:
    """What a worker needs to open an artifact, or a tokenizer."""

    opener: str  # module:Class, which takes the path
    path: str
    stamp: str = ""  # of its files, so that a cached result is not taken for other files at the same path


@dataclass(frozen=True)
class BackendName:
    name: str  # as the variant has it
    location: str = ""  # module:Class, for an engine's backend. A user's is found by its name.
    engines: tuple[str, ...] = ()  # their names, for the message about a mistyped one


@dataclass(frozen=True, kw_only=True)
class Rounding:
    computing: bool = False  # activations are rounded too, and not only the stored weights


@dataclass(frozen=True, kw_only=True)
class BuiltInNoise(Rounding):
    name: str


@dataclass(frozen=True, kw_only=True)
class ByRecipe(Rounding):
    recipe: dict[str, str]  # the storage of each tensor that is rounded


@dataclass(frozen=True, kw_only=True)
class BackendsPrecision(Rounding):
    backend: BackendName
    name: str


@dataclass(frozen=True, kw_only=True)
class AsArtifact(Rounding):
    """The reference takes the artifact's own weights."""

    artifact: Address
    options: dict[str, Any] = field(default_factory=dict)  # those of the variant's `load` that bear on the kernels
    computed: str = ""  # the precision that the engine computes in
    on_gpu: bool = False
    saturates: bool = False
    on_images: bool = False  # whose positions can all hold much the same
    stand_ins: bool = False  # each rounded tensor that cannot be read gets as much noise as its type allows


ADAPTER_SHARE = 0.05  # of each matrix's norm


class PlantedFault(Enum):
    """Each as it stands in a sentence. Goldens know them by their names."""

    FINE_TUNE = f"a fine-tune that moves each matrix by {ADAPTER_SHARE:.0%}"
    ZEROED_EXPERT = "one expert zeroed"
    HALF_POSITIONS = "its positions halved, as by a RoPE scale of 2"
    TENTH_OF_THE_BASE = "its RoPE base divided by 10"


@dataclass(frozen=True, kw_only=True)
class Planted(Rounding):
    fault: PlantedFault
