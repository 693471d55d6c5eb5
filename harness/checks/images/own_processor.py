"""The image processor that lies beside an image encoder, whose users' code reads it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from harness.checks.images.probes import IMAGES, OF_PIXELS, Judgement, fault
from harness.core.check import Evidence, FileCheck
from harness.core.failures import StepFailed
from harness.core.finding import WITH_THE_REFERENCE, Finding, Link, Verdict, not_examined, out_of_scope
from harness.core.step import Context, step
from harness.inventory.side_files import IMAGE_PROCESSOR
from harness.report.exhibits import PixelExhibits
from harness.support.files import stamp

if TYPE_CHECKING:
    from harness.sources.recorded import Files


@dataclass(frozen=True)
class _Compared:
    judgement: Judgement


class OwnProcessor(FileCheck):
    probes = (IMAGES, *OF_PIXELS.values())
    link = Link.IMAGES

    async def ask(self, files: "Files") -> _Compared | None:
        golden, reference = files.recorded.golden, files.recorded.reference
        if not (golden.facts.image_shape and files.has_own_files) or files.on_record:
            return None
        if not (own := next((file for file in files.artifact.files() if file.name == IMAGE_PROCESSOR), None)):
            return _only(out_of_scope("the reference's image processor", "the artifact leaves that to your code"))
        if golden.declared.has_a_copy_of(own):
            return _only(Finding(IMAGES.name, Verdict.PASS, "its image processor is the reference's"))
        if not (original := await reference.small_files()):
            return _only(
                not_examined(IMAGES.name, "it takes the reference's image processor", advice=WITH_THE_REFERENCE)
            )
        job = compare_processors(original, own.parent, [stamp([own]), reference.fingerprint])
        try:
            return _Compared(await reference.steps.run(reference.task(job, "comparing pixels")))
        except StepFailed as error:
            return _only(fault(IMAGES, f"its image processor cannot be run: {error}", verdict=Verdict.CRASH))

    def judge(self, evidence: Evidence) -> Iterator[object]:
        if compared := evidence.get(_Compared):
            yield from compared.judgement.findings
            yield PixelExhibits(compared.judgement.pixels)


def _only(finding: Finding) -> _Compared:
    return _Compared(Judgement([finding]))


@step
def compare_processors(_: Context, reference: Path, artifact: Path, _identity: object) -> Judgement:
    from harness.checks.images.processing import judge_pixels, paired
    from harness.reference.vision.processor import ImageProcessor
    from harness.reference.vision.prompts import SIZES, built_in

    due, own = ImageProcessor(str(reference)), ImageProcessor(str(artifact))
    pictures = {f"a {width} × {height} image": [built_in(width, height)] for width, height in SIZES}
    judged = judge_pixels(due, [paired(due, name, x, due.tiles(x), own.tiles(x)) for name, x in pictures.items()])
    return Judgement([Finding(IMAGES.name, Verdict.PASS), *judged.findings], judged.pixels)
