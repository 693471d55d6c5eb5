"""Asks a model about images, and has the reference judge each link on the model's own output of the one before."""

import asyncio
import hashlib
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from harness.backends.capabilities import ImageInput
from harness.checks.images.probes import (
    DECODER,
    IMAGES,
    LAYOUT,
    OF_PIXELS,
    PIXELS,
    TOWER,
    HeldTower,
    Judgement,
    Roundings,
    gap,
)
from harness.checks.images.served import ServedAnswer, ask_server
from harness.checks.images.tower_file import WEIGHTS, takes_images
from harness.compare.expectation import OnOwnWeights
from harness.compare.limit import HALF_STEP
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.failures import NotMeasured
from harness.core.finding import WITH_THE_REFERENCE, FaultKind, Finding, Link, Verdict
from harness.core.instance import Instance
from harness.core.roundings import AsArtifact, BuiltInNoise
from harness.core.step import Context, Job, step
from harness.golden.golden import Golden, GoldenFiles
from harness.golden.noise import BLOCKS_4, BLOCKS_8
from harness.images.prompts import IMAGE_PROMPTS, ImagePrompt, Seen
from harness.instances.server.answers import Description
from harness.instances.server.client import ServerClient
from harness.report.exhibits import PixelExhibits
from harness.weights.inspection import Inspection

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder
    from harness.sources.recorded import Files


@dataclass(frozen=True)
class Answers:
    """By the number of their prompt. Only the digest is part of a step's key."""

    digest: str
    by_prompt: dict[int, Any] = field(compare=False)


class Images(ModelCheck):
    probes = (IMAGES, LAYOUT, *OF_PIXELS.values(), PIXELS, TOWER, DECODER)
    link = Link.IMAGES
    part, needs_its_part = IMAGE_PROMPTS, False

    def record(self, reference: "Recorder") -> list[ImagePrompt]:
        from harness.reference.vision.processor import Processor
        from harness.reference.vision.prompts import image_prompts

        return image_prompts(Processor(reference.path), reference.inputs)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        if not (prompts := golden.part(IMAGE_PROMPTS)):
            return
        if instance.find(ImageInput):
            yield IMAGES, partial(_ask_backend, instance, prompts)
        elif (server := instance.find(ServerClient)) and server.description.takes_images is not False:
            yield IMAGES, partial(ask_server, server, prompts)

    async def follow_up(self, files: "Files", evidence: Evidence) -> Judgement | None:
        if not (takes_images(evidence) and evidence.answer(IMAGES)):
            return None
        jobs = _of_a_server(files, evidence) if evidence.get(Description) else _of_a_backend(files, evidence)
        measure = partial(files.recorded.reference.measure, doing="judging images", environment=files.with_engine)
        try:
            parts = await asyncio.gather(*map(measure, jobs))
        except NotMeasured as error:
            return Judgement([gap(IMAGES, error.reason, WITH_THE_REFERENCE)])
        findings = [Finding(IMAGES.name, Verdict.PASS), *(finding for part in parts for finding in part.findings)]
        return Judgement(findings, parts[0].pixels)

    def judge(self, evidence: Evidence) -> Iterator[object]:
        if not takes_images(evidence):
            return
        run = evidence.run(IMAGES)
        if judgement := evidence.get(Judgement):
            yield from judgement.findings
            yield PixelExhibits(judgement.pixels)
        elif run.raised or run.misshapen:
            yield Finding(
                IMAGES.name, Verdict.CRASH, f"on an image: {run.raised or run.misshapen}", kind=FaultKind.IMAGES
            )
        elif evidence.golden.is_seeded:
            yield gap(IMAGES, "a seeded model has no image processor", "Check the model at its full size.")
        else:
            yield gap(IMAGES, run.skipped or evidence.missing.get(IMAGE_PROMPTS.name, "the backend is given only text"))


def _ask_backend(instance: Instance, prompts: Sequence[ImagePrompt]) -> dict[int, Seen]:
    """Splitting a model changes no pixels, so several ranks get only the prompts that are run."""
    answers = {}
    for number, prompt in enumerate(prompts):
        if prompt.is_run or not (prompt.needs_no_resizing or instance.context.ranks > 1):
            instance.context.progress()
            answers[number] = instance[ImageInput].see(prompt)
    return answers


def _with_a_digest(answers: dict[int, Any]) -> Answers:
    return Answers(hashlib.sha256(pickle.dumps(answers)).hexdigest(), answers)


def _of_a_backend(files: "Files", evidence: Evidence) -> list[Job[Judgement]]:
    """The pixels are the same in every precision, so their step is run once. Ranks that agree share theirs."""
    golden, seen = files.recorded.files, [trace.probes[IMAGES.name].answer for trace in evidence.traces]
    processed = _with_a_digest({n: Seen(ids=x.ids, tiles=x.tiles) for n, x in seen[0].items()})
    run = [_with_a_digest({n: x for n, x in own.items() if x.logits is not None}) for own in seen if own]
    inspection, held = evidence.get(Inspection) or Inspection(), evidence.get(HeldTower)
    assert held
    is_sound = not (inspection.non_finite or (inspection.read_back and not inspection.may_be_read_back))
    decoder = tower = _roundings(files, evidence, inspection.read_back) if is_sound else None
    if own := files.artifact.tower():
        has_right_weights = not any(x.subject == WEIGHTS.name and x.verdict.is_fault for x in held.findings)
        tower = _roundings(files, evidence, AsArtifact(artifact=own.address)) if has_right_weights else None
    return [
        compare_processing(golden, processed),
        *(compare_numbers(golden, x, tower, decoder) for x in dict.fromkeys(run)),
    ]


def _roundings(files: "Files", evidence: Evidence, weights: AsArtifact | None) -> Roundings:
    computed, stored = evidence.traces[0].loaded.computed, [weights] if weights else []
    if computed == "float32":
        return Roundings(stored=stored)
    if not weights or (files.runs_on_reference_code and computed in HALF_STEP):
        return Roundings(
            stored=stored, computing=[BuiltInNoise(name=computed if computed in HALF_STEP else BLOCKS_8), *stored]
        )
    options = {key: value for key, value in files.load.items() if key in files.artifact.kernel_options}
    on_gpu = files.recorded.device == "cuda"
    kernels = AsArtifact(artifact=weights.artifact, computing=True, computed=computed, options=options, on_gpu=on_gpu)
    return Roundings(stored=stored, computing=[replace(kernels, on_images=True)])


def _of_a_server(files: "Files", evidence: Evidence) -> list[Job[Judgement]]:
    """A server does not tell how its tower is stored or computed, so the noise is that of 8 bits at least."""
    said, expectation = evidence.get(Description), evidence.expectation
    assert said
    stored = [expectation.weights] if isinstance(expectation, OnOwnWeights) else []
    noise = BuiltInNoise(name=BLOCKS_4 if said.precision.is_coarse and not stored else BLOCKS_8)
    answers: dict[int, ServedAnswer] = evidence.answer(IMAGES) or {}
    return [
        compare_served(
            files.recorded.files, _with_a_digest(answers), Roundings(stored=stored, computing=[*stored, noise])
        )
    ]


@step
def compare_processing(context: Context, files: GoldenFiles, answers: Answers) -> Judgement:
    from harness.checks.images.processing import judge_processing

    return judge_processing(context, files.load(), answers.by_prompt)


@step
def compare_numbers(
    context: Context, files: GoldenFiles, answers: Answers, tower: Roundings | None, decoder: Roundings | None
) -> Judgement:
    """A part whose weights are wrong has no roundings."""
    from harness.checks.images.numbers import judge_numbers

    return Judgement(judge_numbers(context, files.load(), answers.by_prompt, tower, decoder))


@step
def compare_served(context: Context, files: GoldenFiles, answers: Answers, roundings: Roundings) -> Judgement:
    from harness.checks.images.served_numbers import judge_served

    return Judgement(list(judge_served(context, files.load(), answers.by_prompt, roundings)))
