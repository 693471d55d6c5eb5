"""Whether a target takes images at all, and the weights and settings of a file that has only the vision tower."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from harness.artifact import Artifact
from harness.checks.images.probes import GAP, IMAGES, ONLY_TEXT, TOWER, HeldTower, gap, is_switched_off
from harness.core.check import Evidence, FileCheck
from harness.core.failures import NotMeasured
from harness.core.finding import (
    OUTPUT,
    SETTINGS,
    WITH_THE_REFERENCE,
    FaultKind,
    Finding,
    Link,
    Probe,
    Verdict,
    checked,
    not_examined,
    note,
    out_of_scope,
)
from harness.core.roundings import Address
from harness.core.step import Context, step
from harness.golden.golden import GoldenFiles
from harness.images.prompts import VISION, has_a_tower
from harness.instances.server.answers import Description
from harness.support.messages import SETTING, Message
from harness.support.spelling import some_of
from harness.weights.comparison import TensorComparison
from harness.weights.judge import judge_weights
from harness.weights.unpaired import items_of

if TYPE_CHECKING:
    from harness.sources.recorded import Files

WEIGHTS = Probe[None]("mmproj-weights", "the weights of the vision tower")
OWN_SETTINGS = Probe[None]("mmproj-settings", "the settings of the vision tower")
_ITEM = "the reference's vision tower"
_RIGHT_FILE = Message(
    "Convert the tower again from the reference, or name the right file with ", SETTING["mmproj"], "."
)


class TowerFile(FileCheck):
    probes = (WEIGHTS, OWN_SETTINGS)
    link = Link.IMAGES

    async def ask(self, files: "Files") -> HeldTower | None:
        if not has_a_tower(files.recorded.golden):
            return None
        is_asked_for = files.expects_images or bool(files.recorded.inputs.image_prompts)
        if IMAGES.name in files.skip or not (tower := files.artifact.tower()):
            return HeldTower(files.artifact.may_hold(VISION), is_asked_for=is_asked_for)
        originals = await files.recorded.reference.small_files()
        findings = [*_settings(tower, list(tower.items(files.recorded.golden.declared, originals)))]
        findings += await _weights(files, tower)
        return HeldTower(True, [note(f"The vision tower is that of {tower.path.name}."), *findings], is_asked_for)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        if not (held := evidence.get(HeldTower)):
            return
        if is_switched_off(evidence):
            yield out_of_scope(_ITEM, "the variant's `skip` switches images off")
        elif takes_images(evidence):
            yield from (checked(_ITEM, IMAGES.name), *held.findings)
        elif held.is_asked_for:
            reason = "this target takes no images, but you gave images, an mmproj file, or an `xfail` for images"
            yield not_examined(
                _ITEM,
                reason,
                advice=Message("Give the target its vision tower, such as its mmproj file. ", ONLY_TEXT),
                gap=GAP,
            )
        else:
            yield out_of_scope(_ITEM, "this is the text model alone, so no image was checked")


def takes_images(evidence: Evidence) -> bool:
    """Whether they are to be checked. What a server says of itself comes before what its files allow."""
    held, said = evidence.get(HeldTower), evidence.get(Description)
    if not held or is_switched_off(evidence):
        return False
    return held.is_held if not said or said.takes_images is None else said.takes_images


def _settings(tower: Artifact, items: Sequence[Finding]) -> Iterator[Finding]:
    wrong = [f"{item.subject} {item.reason}" for item in items if item.verdict.is_fault]
    yield from (_of_the_tower(item, OWN_SETTINGS) for item in items if not item.verdict.is_fault)
    if wrong:
        yield _fault(OWN_SETTINGS, f"in {tower.path.name}, {some_of(wrong, '; ')}")
    else:
        yield Finding(OWN_SETTINGS.name, Verdict.PASS)


async def _weights(files: "Files", tower: Artifact) -> list[Finding]:
    if broken := tower.non_finite():
        return [_fault(WEIGHTS, f"in {tower.path.name}, {some_of(list(broken))} has NaN or infinity")]
    job = compare_tower(files.recorded.of_the_model, tower.address)
    try:
        tensors = await files.recorded.reference.measure(job, "judging the tower's weights", files.with_engine)
    except NotMeasured as error:
        return [gap(WEIGHTS, error.reason, WITH_THE_REFERENCE)]
    whole, items = judge_weights(tensors), [_of_the_tower(item, WEIGHTS) for item in items_of(tensors)]
    if whole.verdict.is_fault:
        return [replace(_fault(WEIGHTS, f"in {tower.path.name}, {whole.reason}"), where=whole.where)]
    return [Finding(WEIGHTS.name, Verdict.PASS, whole.reason), *items]


def _fault(probe: Probe[None], reason: str) -> Finding:
    return Finding(probe.name, Verdict.DRIFT, reason, kind=FaultKind.IMAGES, advice=_RIGHT_FILE)


def _of_the_tower(item: Finding, probe: Probe[None]) -> Finding:
    """What the output shows of a text model's item, the embeddings show of a tower's."""
    if item.in_doubt:
        return checked(item.subject, TOWER.name)
    names = {OUTPUT: TOWER.name, SETTINGS: probe.name, "weights": WEIGHTS.name}
    return replace(item, checked_by=tuple(names.get(name, name) for name in item.checked_by))


@step
def compare_tower(context: Context, files: GoldenFiles, tower: Address) -> list[TensorComparison]:
    from harness.reference.model import load_reference
    from harness.reference.rounded import paired

    return list(paired(tower, load_reference(context, files.load().facts).model).comparisons(context.share_done))
