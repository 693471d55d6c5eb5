"""Tries a cell's limit on the reference with faults planted, where nothing has checked the cell's weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from harness.compare.expectation import Expectation
from harness.compare.routes import for_own_routes
from harness.core.check import Evidence, ModelCheck, UnverifiedWeights
from harness.core.finding import Control
from harness.core.roundings import Planted, PlantedFault
from harness.golden.noise import position_errors, rms
from harness.golden.parts import Part
from harness.golden.sketch import LOG_PROBABILITIES, Floats

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

_OF_WEIGHTS = (PlantedFault.FINE_TUNE, PlantedFault.ZEROED_EXPERT)


@dataclass(frozen=True)
class PlantedRun:
    fault: str  # a `PlantedFault`'s name
    differences: dict[str, Floats]  # from the golden's log-probabilities, by entry


PLANTED = Part[list[PlantedRun]]("planted faults", list[PlantedRun], wanted_by=UnverifiedWeights, is_costly=True)


class Controls(ModelCheck):
    """It measures, and `conclude` judges."""

    part, needs_its_part = PLANTED, False

    def record(self, reference: "Recorder") -> list[PlantedRun]:
        from harness.reference.planting import can_take

        runs = []
        for fault in (fault for fault in PlantedFault if can_take(reference.model, fault)):
            run = reference.rounded(Planted(fault=fault), searches=False)
            moved = [each[:, LOG_PROBABILITIES].astype(np.float16) for each in run.differences]
            runs.append(PlantedRun(fault.name, dict(zip(reference.golden.rows, moved, strict=True))))
        return runs

    def judge(self, evidence: Evidence) -> Iterator[Control]:
        if not isinstance(evidence.expectation, Expectation):
            return
        names = [entry.name for entry in evidence.golden.group("text")]
        limit = for_own_routes(evidence.expectation, names).limit
        for run in (run for run in evidence.golden.part(PLANTED) or () if PlantedFault[run.fault] in _OF_WEIGHTS):
            errors = np.concatenate([position_errors(run.differences[name]) for name in names])
            # Rounding is left out of the control's error, so a real fault of its size stands a little higher.
            yield Control(
                PlantedFault[run.fault].value, float(rms(errors)) / limit.multiples.rms / limit.level(names).rms
            )
