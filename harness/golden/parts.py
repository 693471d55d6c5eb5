"""A golden's named parts. Each belongs to one check, and is stored by its type, so the check needs no format."""

import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from harness.golden import store

if TYPE_CHECKING:
    from harness.core.inputs import Inputs
    from harness.golden.golden import Golden

T = TypeVar("T")


@dataclass(eq=False)
class Packed:
    """A part as it is stored. It is unpacked on first use, so one whose check is unknown here is kept whole."""

    description: Any  # a JSON value
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    unpacked: Any = None


@dataclass(frozen=True)
class Part(Generic[T]):
    """A part's name, the type of its value, and when it is recorded. A value may also be None, for "there is none".

    The type is made of dataclasses, lists, dicts, arrays and JSON's own types.
    """

    name: str
    kind: Any
    # Where the reference is large, or the part takes inputs of its own, it waits for a cell with this capability.
    wanted_by: type | None = None
    applies: "Callable[[Golden, Inputs], bool]" = lambda _golden, _inputs: True
    takes_weights: bool = True  # false where the reference's config is enough
    per_model: bool = False  # it does not depend on the inputs
    with_entries: bool = False  # it adds inputs or bears on the noise, so it is only recorded along with those
    noises: tuple[str, ...] = ()  # that its check needs beside the built-in ones
    is_costly: bool = False  # it takes several runs, so it always waits for a cell that wants it
    in_file: bool = True  # false for one that is only kept in the cache

    def is_wanted_by(self, capabilities: frozenset[type]) -> bool:
        return self.wanted_by is None or self.wanted_by in capabilities

    def pack(self, value: T | None) -> Packed:
        arrays: dict[str, NDArray[Any]] = {}
        return Packed(pack(value, arrays), arrays, value)

    def unpack(self, packed: Packed) -> T:
        value: T = unpack(self.kind, packed.description, packed.arrays)
        return value


def pack(value: Any, arrays: dict[str, NDArray[Any]], place: str = "") -> Any:
    """The value as JSON. Each array is put into `arrays`, and its name there stands in its place."""
    if isinstance(value, np.ndarray):
        arrays[place] = value
        return place
    if is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): pack(each, arrays, f"{place}/{key}") for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [pack(each, arrays, f"{place}/{index}") for index, each in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def unpack(kind: Any, stored: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
    """Undoes `pack`, for a value of this type."""
    kind = getattr(kind, "__value__", kind)  # numpy's aliases
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    origin = typing.get_origin(getattr(origin, "__value__", None)) or origin
    if stored is None or not isinstance(stored, str | list | dict):
        return stored
    if origin in (types.UnionType, typing.Union):
        return unpack(arguments[0], stored, arrays)  # the other member is None
    if origin is np.ndarray:
        return arrays[str(stored)]
    if is_dataclass(origin) and isinstance(stored, dict):
        hints: Any = typing.get_type_hints(origin)
        return origin(**{name: unpack(hints[name], each, arrays) for name, each in stored.items()})  # type: ignore[operator]
    if origin in (dict, Mapping) and isinstance(stored, dict):
        return {arguments[0](key): unpack(arguments[1], each, arrays) for key, each in stored.items()}
    if origin in (list, Sequence):
        return [unpack(arguments[0], each, arrays) for each in stored]
    return tuple(stored) if origin is tuple else stored


def stored_parts(parts: Mapping[str, Packed]) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """The parts' descriptions by name, and all their arrays."""
    arrays = {f"part:{name}:{place}": array for name, part in parts.items() for place, array in part.arrays.items()}
    return {name: part.description for name, part in parts.items()}, arrays


def parts_in(descriptions: Mapping[str, Any], arrays: store.Arrays) -> dict[str, Packed]:
    def own(prefix: str) -> dict[str, NDArray[Any]]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    return {name: Packed(description, own(f"part:{name}:")) for name, description in descriptions.items()}


def save_parts(parts: Mapping[str, Packed], path: Path) -> None:
    """Writes parts that were recorded after their golden. Such files lie only in the cache."""
    description, arrays = stored_parts(parts)
    store.save(path, version=1, description=description, arrays=arrays)


def load_parts(path: Path) -> dict[str, Packed]:
    _, description, arrays = store.load(path, version=1)
    return parts_in(description, arrays)
