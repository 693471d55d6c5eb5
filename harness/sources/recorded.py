"""A golden along with its reference, from which all that the golden lacks is recorded on first use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness import registry
from harness.artifact import Artifact
from harness.core.check import Check
from harness.core.failures import NotMeasured
from harness.core.finding import SkipCause
from harness.core.inputs import Inputs
from harness.core.roundings import AsArtifact, BackendsPrecision, ByRecipe, Rounding
from harness.core.step import VALUE, read
from harness.golden.golden import Golden, GoldenFiles, Provenance, load_golden
from harness.golden.parts import Part, load_parts, save_parts
from harness.golden.routes import ROUTES
from harness.install.environment import Environment
from harness.reference.recorded_artifacts import RECORDED, RecordedArtifact, artifacts_in, digest_files, kernels_of
from harness.reference.step_values import GOLDEN_FILE, MERGES, PARTS_FILE, RoundedRun
from harness.reference.steps import RecordingPlan, record_golden, record_part, run_rounded
from harness.sources.reference import Reference
from harness.support.files import digest, stamp
from harness.support.messages import Phrase

_NO_INPUTS = Inputs(prompts=[], max_new_tokens=0, long_cap=0)


@dataclass(frozen=True)
class Recorded:
    reference: Reference
    inputs: Inputs
    golden: Golden
    files: GoldenFiles
    device: str  # that a golden is recorded on
    missing: Mapping[str, Phrase] = field(default_factory=dict)  # the parts that could not be had, and why

    @property
    def of_the_model(self) -> GoldenFiles:
        """The golden's files, for a step whose result does not depend on the inputs."""
        provenance = self.golden.provenance
        return replace(self.files, digest=digest([provenance.fingerprint | {"inputs": ""}, provenance.versions]))

    async def with_parts_for(self, offers: frozenset[type]) -> "Recorded":
        """The golden with each part that a check wants of an instance with these capabilities, or why it has not.

        With none, only files are examined, so no part is worth running the reference on its inputs for.
        """
        recorded, owners = self, [(check, check.part) for check in registry.checks() if check.part]
        # Whether a part applies can depend on the config, which is the part that takes no weights.
        for check, part in sorted(owners, key=lambda pair: pair[1].takes_weights):
            is_wanted = part.is_wanted_by(offers) and (bool(offers) or not part.with_entries)
            if is_wanted and part.applies(recorded.golden, self.inputs):
                try:
                    recorded = await recorded.with_part(check, offers)
                except NotMeasured as error:
                    recorded = replace(recorded, missing={**recorded.missing, part.name: error.reason})
        return recorded

    async def with_part(self, check: Check, offers: frozenset[type] = frozenset()) -> "Recorded":
        """The one rule for a missing part: it is recorded from the reference, into the cache. No golden is changed.

        Raises `NotMeasured`.
        """
        part, reference = check.part, self.reference
        if part is None or part.name in self.golden.parts:
            return self
        if part.with_entries:
            return await self._with_entries_for(part, offers)
        job = record_part(*((self.of_the_model, _NO_INPUTS) if part.per_model else (self.files, self.inputs)), check)
        task = reference.task(job, f"recording the {part.name}")
        return self._with_file(await reference.measured(task, takes_weights=part.takes_weights))

    async def with_positions(self) -> "Recorded":
        """With the reference's output, which a golden of its files alone lacks. Raises `NotMeasured`."""
        return self if self.golden.positions else await self._with_entries_for(ROUTES, frozenset())

    async def _with_entries_for(self, part: Part[Any], offers: frozenset[type]) -> "Recorded":
        """It takes a whole recording, which then serves every such part that these capabilities want."""

        def is_due(other: Part[Any]) -> bool:
            return (
                other is part or other.name in self.golden.parts or (other.with_entries and other.wanted_by in offers)
            )

        if self.reference.settings.frozen:
            raise NotMeasured("--frozen forbids recording a golden", SkipCause.MACHINE)
        checks = [x for x in registry.checks() if x.part and is_due(x.part)]
        plan = RecordingPlan(inputs=self.inputs, provenance=self.golden.provenance, checks=checks)
        task = self.reference.task(record_golden(plan, self.files), "recording")
        path = await self.reference.measured(replace(task, is_slow=True), self.device) / GOLDEN_FILE
        return replace(self, golden=load_golden(path), files=GoldenFiles(path.parent.name, path))

    def _with_file(self, folder: Path) -> "Recorded":
        golden = replace(self.golden, parts={**self.golden.parts, **load_parts(folder / PARTS_FILE)})
        return replace(self, golden=golden, files=replace(self.files, parts=(*self.files.parts, folder / PARTS_FILE)))

    async def rounded(
        self, rounding: Rounding, environment: Environment | None = None, *, searches: bool | None = None
    ) -> tuple[RoundedRun, GoldenFiles]:
        """A run of the reference with that rounding, and the golden's files with the expert routing that it took.

        By default the beams are searched again where only weights are rounded. Raises `NotMeasured`.
        """
        if isinstance(rounding, AsArtifact) and rounding.artifact.opener == RECORDED:
            return self._as_recorded(rounding)
        searches = bool(self.golden.beams) and (not rounding.computing if searches is None else searches)
        doing = "measuring the kernels' noise" if rounding.computing else "running on rounded weights"
        task = self.reference.task(run_rounded(self.files, rounding, searches=searches), doing, environment)
        # A user's backend may have changed since the last run.
        folder = await self.reference.measured(replace(task, is_lasting=not isinstance(rounding, BackendsPrecision)))
        self.reference.roundings.append((rounding, environment, searches))
        return read(folder / VALUE), replace(self._with_file(folder).files, digest=folder.name)

    def _as_recorded(self, rounding: AsArtifact) -> tuple[RoundedRun, GoldenFiles]:
        (artifact, *_) = (each for each in artifacts_in(self.golden) if each.digest == rounding.artifact.stamp)
        if not (run := artifact.run_with(rounding)):
            raise NotMeasured(
                f"{artifact.name} was recorded with other dtypes or `load` options; record it again", SkipCause.MACHINE
            )
        folder = self.reference.pool.folder / digest([self.files.digest, artifact.digest, kernels_of(rounding)])
        save_parts({ROUTES.name: ROUTES.pack(run.effect.routes)} if run.effect.routes else {}, folder / PARTS_FILE)
        return run, replace(self._with_file(folder).files, digest=folder.name)

    async def digest_of(self, artifact: Artifact) -> str:
        files = artifact.examined_files()
        inner = [x for file in files if file.is_dir() for x in sorted(file.rglob("*"))]
        return await self.reference.run(digest_files(files, stamp([*files, *inner])), "hashing", takes_torch=False)

    async def recorded_as(self, artifact: Artifact) -> RecordedArtifact | None:
        """The golden's record of these very files. Where the reference is at hand, they are checked anew."""
        if not (recorded := artifacts_in(self.golden)) or self.reference.is_here:
            return None
        own = await self.digest_of(artifact)
        return next((each for each in recorded if each.digest == own), None)

    async def finite_run(self, rounding: Rounding) -> RoundedRun | None:
        for merge in self.golden.part(MERGES) or ():
            if rounding == ByRecipe(recipe=merge.recipe):
                return merge.run
        try:
            run, _ = await self.rounded(rounding)
        except NotMeasured:
            return None
        return run if run.is_finite else None


@dataclass(frozen=True, kw_only=True)
class Files:
    """What a `FileCheck` is asked on."""

    recorded: Recorded
    artifact: Artifact
    has_own_files: bool  # other than the reference's
    runs_on_reference_code: bool
    offers: frozenset[type]  # the capabilities of the instance that is to run them
    converter: Environment  # the one that made them, and whose transformers tokenizes for them
    with_engine: Environment  # the reference's libraries, and the engine's build
    load: Mapping[str, Any] = field(default_factory=dict)  # the options that they are loaded with
    skip: Sequence[str] = ()  # the probes that the variant switches off
    expects_images: bool = False  # as the variant says
    on_record: RecordedArtifact | None = None  # the golden's record of them, where that stands in for the reference


async def recording_plan(
    reference: Reference, inputs: Inputs, offers: frozenset[type], *, stays_in_cache: bool, runs_model: bool = True
) -> RecordingPlan:
    """What to record, for instances with these capabilities.

    A golden that stays in the cache has its reference nearby, so optional parts and noises wait for their first use.
    For a small, dense, seeded model it is quicker to take all at once.
    """
    await reference.folder()  # which completes its fingerprint
    case, shape = reference.case, await reference.shape()

    def is_recorded(part: Part[Any]) -> bool:
        if part.is_costly and stays_in_cache:
            return False
        can_wait = part.is_costly or part.with_entries or (stays_in_cache and shape.is_large)
        return part.in_file and (runs_model or not part.takes_weights) and (part.is_wanted_by(offers) or not can_wait)

    provenance = Provenance(
        model=Path(case.reference.model or "").name if case.local else case.reference.model or "seeded",
        revision=reference.revision,
        fingerprint=reference.fingerprint | {"inputs": inputs.digest},
        named=case.named,
        versions={},
        device="",
    )
    has_lazy_noise = (shape.is_large or (stays_in_cache and shape.experts)) if reference.seeded else stays_in_cache
    checks = [check for check in registry.checks() if check.part and is_recorded(check.part)]
    return RecordingPlan(
        inputs=inputs, provenance=provenance, checks=checks, every_noise=not has_lazy_noise, runs_model=runs_model
    )


async def recorded_in_cache(reference: Reference, plan: RecordingPlan, device: str) -> Recorded:
    """A golden for a cell whose scope is less than the whole model."""
    task = reference.task(record_golden(plan), "recording" if plan.runs_model else "reading the reference")
    folder = await reference.folder_of(await reference.with_weights(replace(task, is_slow=plan.runs_model), device))
    return Recorded(
        reference,
        plan.inputs,
        load_golden(folder / GOLDEN_FILE),
        GoldenFiles(folder.name, folder / GOLDEN_FILE),
        device,
    )
