"""An artifact's tensors beside the reference's, for the weights link, and in their place, for the other links."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

import numpy as np

from harness.golden.checksums import layer_of
from harness.golden.sketch import Floats
from harness.weights.calibrated import SeenInputs, compare_on_grid
from harness.weights.comparison import TensorComparison, Unpaired
from harness.weights.grids import GridType
from harness.weights.judge import RESHAPED
from harness.weights.layouts import Piece
from harness.weights.measures import compare_by_value
from harness.weights.merges import compare_with_merges
from harness.weights.pairing import Copy, Pairing
from harness.weights.parts import part_name
from harness.weights.source import Rows, Tensor, WeightSource, by_share_done, spread_rows
from harness.weights.unpaired import kind_of, sort_unpaired

_BLOCK = 1 << 16
_SAME_FACTOR = 0.03


class PairedSource(WeightSource):
    """An artifact's tensors, under the reference's names and laid out as the reference's."""

    def __init__(self, reference: Mapping[str, Tensor], artifact: WeightSource, config: Any) -> None:
        self._reference, self._artifact, self._config = reference, artifact, config
        self._pairing = Pairing(reference, artifact, config)
        self._copies = self._pairing.copies
        self._guessed, self.noisy_stand_ins = set[str](), False
        for names in self._unlike_in_every_layer():
            if not reference[names[0]].width:
                self._guessed.update(names)  # a transform that we do not know, if the engine's output is right
            elif all(_has_a_factor_of(config, reference[name], self._copies[name][0]) for name in names):
                self._copies.update({name: [] for name in names})

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """One that cannot be read stays the reference's own, or gets as much noise as its type allows."""
        unread = [x for x in self._unpaired if x.is_unread_and_rounded and self.noisy_stand_ins]
        stand_ins = {x.name: _with_noise(self._reference[x.name], x.bound) for x in unread}
        read = {name: copies[0] for name, copies in self._copies.items() if copies and name not in self._guessed}
        return stand_ins | {name: copy.placement.read_back(self._reference[name]) for name, copy in read.items()}

    def comparisons(
        self, share_done: Callable[[float], None] = lambda _: None, seen: Mapping[str, SeenInputs] | None = None
    ) -> Iterator[TensorComparison]:
        misplaced = self._unlike_other_layers()
        for wanted in by_share_done(self._reference.values(), share_done):
            for placement in (copy.placement for copy in self._copies[wanted.name]):
                for compared in (
                    self._compared(wanted, piece, (seen or {}).get(wanted.name)) for piece in placement.pieces
                ):
                    yield replace(
                        compared, misplaced_as=misplaced.get(wanted.name, ""), rearranged=placement.rearranged
                    )
        yield from self._unpaired

    def candidates(self, name: str) -> list[Tensor]:
        """The stored tensors that may stand for a wrong or missing one of the reference's."""
        wanted = self._reference[name]
        return [copy.placement.read_back(wanted) for copy in self._copies[name]] or self._pairing.left_over(wanted)

    def is_rearranged(self, name: str) -> bool:
        return any(copy.placement.rearranged for copy in self._copies[name])

    def in_stored_order(self, name: str) -> Tensor | None:
        """The one stored tensor that has just this one's rows, in whichever order."""
        pieces = self._copies[name][0].placement.pieces if self._copies[name] else ()
        stored = self._artifact.tensors.get(pieces[0].stored.name) if len(pieces) == 1 else None
        is_plain = (
            stored and stored.shape == self._reference[name].shape and not (pieces[0].lines or pieces[0].transform)
        )
        return stored if is_plain else None

    def _compared(self, wanted: Tensor, piece: Piece, seen: SeenInputs | None) -> TensorComparison:
        """Rows go by their numbers in the reference."""

        def name_part(rows: list[int]) -> str:
            return part_name(wanted, np.unique(piece.rows[rows]).tolist(), self._config)

        def compared_with(source: Tensor) -> TensorComparison:
            stored, expected = piece.compared(source)
            if isinstance(stored.type, GridType):
                return compare_on_grid(wanted.name, stored, expected, None if piece.lines else seen, name_part)
            return compare_by_value(wanted.name, stored, expected, name_part)

        compared = compare_with_merges(wanted, compared_with)
        worst, first = piece.rows[[compared.worst_row, compared.first_changed_row], 0].tolist()
        return replace(compared, worst_row=worst, first_changed_row=first, guessed=wanted.name in self._guessed)

    def _unlike_in_every_layer(self) -> list[list[str]]:
        """The names of each kind of tensor that has a copy in all of several layers, and a near one in none."""
        kinds: dict[str, list[str]] = {}
        for name in self._copies:
            kinds.setdefault(kind_of(name), []).append(name)
        is_far = {
            name: copies and copies[0].error > RESHAPED and not copies[0].is_sure
            for name, copies in self._copies.items()
        }
        return [names for names in kinds.values() if len(names) > 1 and all(is_far[name] for name in names)]

    def _unlike_other_layers(self) -> dict[str, str]:
        """The matrices whose place the other layers give to another kind, each with the name of that place."""
        slots: dict[tuple[str, str, int], dict[str, str]] = {}
        for name, copies in self._copies.items():
            if len(copies) == 1 and (x := copies[0].placement.stored).width and layer_of(x.name) is not None:
                slots.setdefault((x.file, kind_of(x.name), x.first_row), {})[name] = x.name
        misplaced: dict[str, str] = {}
        for (_, slot, _), places in slots.items():
            votes = Counter(map(kind_of, places))
            usual = max(votes, key=lambda kind: (votes[kind], SequenceMatcher(None, kind, slot).ratio()))
            # Layers of two kinds may share a place, and then neither has the other's tensor.
            rivals = {name: usual.replace("*", str(layer_of(name))) for name in places if kind_of(name) != usual}
            misplaced |= {name: places[name] for name, rival in rivals.items() if rival in self._reference}
        return misplaced

    @cached_property
    def _unpaired(self) -> list[TensorComparison]:
        misplaced, lost = [], []
        for name, wanted in self._reference.items():
            if self._copies[name] or wanted.is_zero:  # converters drop a bias of zeros
                continue
            tensor = TensorComparison(name=name, rows=wanted.rows, width=wanted.width)
            if found := self._pairing.in_another_layer(wanted):
                misplaced.append(replace(tensor, dtype=found.type.name, misplaced_as=found.name))
            else:
                lost.append(replace(tensor, unpaired=Unpaired.MISSING))
        extra = [x for x in self._pairing.extra if all(x.name != each.misplaced_as for each in misplaced)]
        return [*misplaced, *sort_unpaired(lost, extra, [name for name, copies in self._copies.items() if copies])]


def _has_a_factor_of(config: Any, wanted: Tensor, copy: Copy) -> bool:
    """Whether a multiplier of the config has been folded into the tensor, in a way that its engine does not list."""
    rows = spread_rows(wanted.rows, _BLOCK // wanted.width)
    factor = float(np.linalg.norm(copy.placement.read_back(wanted).read(rows)) / np.linalg.norm(wanted.read(rows)))
    named = [value for key, value in getattr(config, "__dict__", {}).items() if re.search("multiplier|scal", key)]
    values = [x for value in named for x in (value if isinstance(value, list) else [value]) if type(x) is float]
    return any(math.isclose(factor, x, rel_tol=_SAME_FACTOR) for x in values if abs(x - 1) > 2 * RESHAPED)


def _with_noise(tensor: Tensor, share: float) -> Tensor:
    def read(rows: Rows) -> Floats:
        values = tensor.read(rows)
        noise = np.random.default_rng(zlib.crc32(values.tobytes())).standard_normal(values.shape, np.float32)
        return np.asarray(values + noise * np.float32(share) * np.sqrt(np.mean(values**2)))

    return replace(tensor, read=read)
