"""The image processor that lies beside an artifact, and that its users' code reads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.checks.images.probes import IMAGES, OF_PIXELS, Judgement, fault
from harness.core.check import Evidence, FileCheck
from harness.core.failures import StepFailed
from harness.core.finding import WITH_THE_REFERENCE, Finding, Link, Probe, Verdict, not_examined, out_of_scope
from harness.core.step import Context, step
from harness.golden.declared import IMAGE_PROCESSORS, image_settings_in
from harness.images.prompts import VISION, has_a_tower
from harness.inventory import settings
from harness.protocol import Unsupported
from harness.report.exhibits import PixelExhibits
from harness.support.files import stamp
from harness.support.spelling import some_of

if TYPE_CHECKING:
    from harness.sources.recorded import Files

OWN_SETTINGS = Probe[None]("image-settings", "the settings of the image processor")
_ITEM = "the reference's image processor"
_COPY = "Copy the reference's preprocessor_config.json and processor_config.json over its own."
# Each changes the pixels of some image, if not of a built-in one.
_OF_PIXELS = ("image_mean", "image_std", "rescale_factor", "resample", "size", "min_pixels", "max_pixels")
_NAMES = ("image_processor_type", "processor_class", "feature_extractor_type")  # the class that loads is compared


@dataclass(frozen=True)
class _Compared:
    judgement: Judgement


class OwnProcessor(FileCheck):
    """A model that writes text shows its pixels as it runs. An image encoder is given them, so they are made here."""

    probes = (IMAGES, OWN_SETTINGS, *OF_PIXELS.values())
    link = Link.IMAGES

    async def ask(self, files: "Files") -> _Compared | None:
        golden, reference = files.recorded.golden, files.recorded.reference
        is_an_encoder = bool(golden.facts.image_shape)
        takes_images = is_an_encoder or (has_a_tower(golden) and files.artifact.may_hold(VISION))
        if not (takes_images and files.has_own_files) or files.on_record:
            return None
        own = [file for file in files.artifact.files() if file.name in IMAGE_PROCESSORS]
        if IMAGES.name in files.skip or not (own and image_settings_in(own[0].parent)):
            return _only(out_of_scope(_ITEM, "the artifact leaves that to your code")) if is_an_encoder else None
        probes = [OWN_SETTINGS, *([IMAGES] if is_an_encoder else [])]
        has_each = {file.name for file in own} == golden.declared.files.keys() & IMAGE_PROCESSORS
        if has_each and all(map(golden.declared.has_a_copy_of, own)):
            return _only(*(Finding(x.name, Verdict.PASS, "its image processor is the reference's") for x in probes))
        if not (original := await reference.small_files()):
            return _only(*(not_examined(x.name, f"it takes {_ITEM}", advice=WITH_THE_REFERENCE) for x in probes))
        job = compare_processors(original, own[0].parent, is_an_encoder, [stamp(own), reference.fingerprint])
        try:
            return _Compared(await reference.steps.run(reference.task(job, "comparing image processors")))
        except StepFailed as error:
            return _only(fault(probes[-1], f"its image processor cannot be run: {error}", verdict=Verdict.CRASH))

    def judge(self, evidence: Evidence) -> Iterator[object]:
        if compared := evidence.get(_Compared):
            yield from compared.judgement.findings
            yield from [PixelExhibits(compared.judgement.pixels)] if compared.judgement.pixels else ()


def _only(*findings: Finding) -> _Compared:
    return _Compared(Judgement(findings))


@step
def compare_processors(_: Context, reference: Path, artifact: Path, with_pixels: bool, _identity: object) -> Judgement:
    from harness.reference.vision.processor import ImageProcessor

    try:
        due = ImageProcessor(str(reference))
    except Unsupported as error:
        return Judgement([not_examined(x.name, str(error)) for x in (OWN_SETTINGS, *[IMAGES] * with_pixels)])
    own = ImageProcessor(str(artifact))
    findings = list(_compare_settings(due.settings, own.settings))
    if not with_pixels:
        return Judgement(findings)
    from harness.checks.images.processing import judge_pixels, paired
    from harness.reference.vision.prompts import SIZES, built_in

    pictures = {f"a {width} × {height} image": [built_in(width, height)] for width, height in SIZES}
    judged = judge_pixels(due, [paired(due, name, x, due.tiles(x), own.tiles(x)) for name, x in pictures.items()])
    return Judgement([Finding(IMAGES.name, Verdict.PASS), *findings, *judged.findings], judged.pixels)


def _compare_settings(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> Iterator[Finding]:
    """No set of images takes every branch, so a setting that differs is never passed."""
    different = {
        key: f"is {settings.shown(actual.get(key))}, and the reference's is {settings.shown(expected.get(key))}"
        for key in sorted(expected.keys() | actual.keys())
        if key not in _NAMES and not settings.is_same(actual.get(key), expected.get(key))
    }
    yield from (
        not_examined(f"its image processor's {x}", f"it {different[x]}") for x in different if x not in _OF_PIXELS
    )
    if wrong := [f"{key} {reason}" for key, reason in different.items() if key in _OF_PIXELS]:
        yield replace(fault(OWN_SETTINGS, f"in its image processor, {some_of(wrong, '; ')}"), advice=_COPY)
    else:
        yield Finding(OWN_SETTINGS.name, Verdict.PASS)
