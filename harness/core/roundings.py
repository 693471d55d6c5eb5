"""The ways to round the reference that a golden does not have, as a step is told them."""

from dataclasses import dataclass, field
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
    options: dict[str, Any] = field(default_factory=dict)  # the variant's `load` table, which bears on the kernels
    saturates: bool = False
