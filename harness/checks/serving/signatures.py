"""Finds a fault that a coarse limit would pass, by its signature: the direction in which it moves log-probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from harness.checks.controls import PLANTED, PlantedRun
from harness.checks.serving import numbers
from harness.checks.serving.asking import Asker
from harness.checks.serving.heard import NUMBERS, Heard
from harness.checks.serving.texts import PROSE
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import Finding, Link, Probe, Verdict
from harness.core.instance import Instance
from harness.core.roundings import PlantedFault
from harness.golden.golden import Golden
from harness.golden.sketch import LOG_PROBABILITIES, Floats, Sketch
from harness.instances.server.answers import Positions
from harness.instances.server.client import ServerClient

SIGNATURE = Probe[Positions]("signature", "the signatures of known faults", required=False)

# Between what sound and faulty servers reach: see docs/figures.md. Rounding itself leans towards the first.
LEAST_SLOPES = {PlantedFault.HALF_POSITIONS: 0.5, PlantedFault.TENTH_OF_THE_BASE: 0.45}
LEAST_SIGNIFICANCE = 5  # standard errors
_TOKENS = 8  # of a position: the reference's likeliest, which a server that is off still lists
_FEWEST_POSITIONS = 32


@dataclass(frozen=True)
class Fit:
    fault: PlantedFault
    slope: float  # of the server's error on the signature: near 0 without the fault, and near 1 with it
    significance: float  # the slope over its standard error


class Signatures(ModelCheck):
    probes = (SIGNATURE,)
    link = Link.MODEL
    needs = (ServerClient,)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        asker = Asker(instance, golden)
        if asker.client.description.precision.is_coarse:  # a finer server's limit catches these faults by itself
            yield SIGNATURE, lambda: {entry.name: asker.follow(entry) for entry in golden.group(PROSE)}

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        heard = Heard(evidence)
        runs = [run for run in evidence.golden.part(PLANTED) or () if PlantedFault[run.fault] in LEAST_SLOPES]
        if heard.is_misled or heard.unevenness or not (fits := [fit for run in runs if (fit := _fit(heard, run))]):
            return
        ratios = {fit.fault.name.lower(): fit.slope for fit in fits}
        shown = [x for x in fits if x.slope >= LEAST_SLOPES[x.fault] and x.significance >= LEAST_SIGNIFICANCE]
        if not shown:
            yield Finding(SIGNATURE.name, Verdict.PASS, "its error is not that of a known fault", ratios=ratios)
            return
        best = max(shown, key=lambda fit: fit.significance)
        reason = f"its log-probabilities are off in the way that the reference's are with {best.fault.value}"
        where = f"They show {best.slope:.0%} of that fault's effect, which rounding does not."
        advice = "Check the RoPE settings that it was started with, and those of its file."
        yield Finding(SIGNATURE.name, Verdict.DRIFT, reason, where, ratios, advice=advice)


def _fit(heard: Heard, run: PlantedRun) -> Fit | None:
    positions = heard.positions(SIGNATURE)
    if not any(positions.values()):
        positions = {name: steps for probe in NUMBERS for name, steps in heard.positions(probe).items()}
    entries = []
    for entry in heard.golden.entries:
        values = entry.sketch.values.copy()
        values[:, LOG_PROBABILITIES] += run.differences.get(entry.name, 0)
        entries.append(replace(entry, sketch=Sketch(values, entry.sketch.top)))
    goldens = heard.golden, replace(heard.golden, entries=entries)
    errors, signatures = [], []
    for sound, faulty in zip(*(numbers.against_golden(positions, golden) for golden in goldens), strict=True):
        if len(tokens := sorted(sound.expected, key=sound.expected.__getitem__)[-_TOKENS:]) == _TOKENS:
            expected = np.array([sound.expected[token] for token in tokens])
            errors.append(_residual(np.array([sound.actual.get(x, sound.actual_floor) for x in tokens]), expected))
            signatures.append(_residual(np.array([faulty.expected[x] for x in tokens]), expected))
    error, signature = np.array(errors), np.array(signatures)
    if len(errors) < _FEWEST_POSITIONS or not (size := float(np.sum(signature**2))) > 0:
        return None
    slope = float(np.sum(error * signature)) / size
    # The tokens of one position err together, so each position counts once.
    spread = float(np.linalg.norm(((error - slope * signature) * signature).sum(axis=1))) / size
    return Fit(PlantedFault[run.fault], slope, slope / max(spread, 1e-9))


def _residual(values: Floats, expected: Floats) -> Floats:
    """What is left of a position's error without a shift and a change of temperature, which any damage brings."""
    centred, error = expected - expected.mean(), values - expected
    return np.asarray(error - error.mean() - centred * (error @ centred) / max(centred @ centred, 1e-30))
