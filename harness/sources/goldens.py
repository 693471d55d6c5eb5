"""Finds a case's golden, tells whether it is stale, and records it."""

import shlex
from dataclasses import replace
from pathlib import Path

from harness.case.case import Case
from harness.case.options import Settings
from harness.golden.golden import Golden, Provenance, load_golden
from harness.golden.store import Damaged
from harness.reference.fetch import IMAGE_PROCESSOR
from harness.reference.step_values import GOLDEN_FILE
from harness.reference.steps import record_golden
from harness.sources.recorded import recording_plan
from harness.sources.reference import Reference
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import digest, refuse_impostor, write_atomically

_SHORTEST_COMMIT = 7


class GoldenFile:
    def __init__(self, reference: Reference, settings: Settings) -> None:
        self._reference, self._settings, self._inputs = reference, settings, reference.case.inputs

    @property
    def destination(self) -> Path:
        """The path that a recording is written to. It is never in the package."""
        case = self._reference.case
        own = case.has_file and not case.packaged
        folder = self._settings.goldens or (case.folder.parent / "goldens" if own else cache.folder(cache.Kind.GOLDENS))
        return folder.resolve() / self._name(self._identity())

    @property
    def path(self) -> Path:
        case, path = self._reference.case, self.destination
        if path.exists():
            return path
        if case.packaged and not self._settings.goldens:
            return case.folder.parent / "goldens" / path.name
        if not case.has_file and not self._reference.fingerprint:
            # Offline, `check` cannot know the revision, and takes the last one that it recorded of this hub model.
            newest_first = sorted(self._for_any_revision(), key=lambda file: -file.stat().st_mtime)
            return next((file for file in newest_first if self._is_of_this_hub_model(file)), path)
        return path

    @property
    def is_unrecorded(self) -> bool:
        """Whether no golden can exist. It is asked before the reference is fetched, when its state is unknown."""
        return not self._for_any_revision() and not self.path.exists()

    def _for_any_revision(self) -> list[Path]:
        """The goldens that `check` has recorded for a model of this name and these inputs, at any revision."""
        start, state, end = self._name("\0").partition("\0")
        files = self.destination.parent.glob("*") if state else ()
        return [file for file in files if file.name.startswith(start) and file.name.endswith(end)]

    def load(self) -> Golden | None:
        """Raises for a golden that is damaged or stale, and for a missing one under --frozen."""
        path = self.path
        if not path.exists():
            if self._settings.frozen:
                fix = f"Run: {self._record_command()}" if self._reference.case.has_file else "Run without it once."
                raise HarnessError(f"There is no golden {path}, and --frozen forbids recording one. {fix}")
            return None
        try:
            golden = load_golden(path)
        except Damaged as error:
            refuse_impostor(path)
            raise HarnessError(f"The golden {path} is damaged: {error}. {self._how_to_fix()}") from error
        then, now = golden.provenance, self._reference.fingerprint | {"inputs": self._inputs.digest}
        unknown = [*then.not_recorded, *({IMAGE_PROCESSOR} - then.fingerprint.keys())]  # text does not depend on that
        if changed := [x for x in now if then.fingerprint.get(x) != now[x] and x not in unknown]:
            raise HarnessError(f"The golden {path} is stale: the {' and '.join(changed)} changed. {self._how_to_fix()}")
        return golden

    def is_confirmed(self, golden: Golden) -> bool:
        """Whether the reference itself has been seen to be the golden's: by its recipe, its weights or its commit."""
        reference = self._reference
        same_commit = reference.revision is not None and reference.revision == golden.provenance.revision
        return reference.seeded or same_commit or "weights" in reference.fingerprint

    def check_names(self, golden: Golden) -> None:
        """Where the reference cannot be seen, the case must at least name what the golden was recorded from."""
        moved_on = self._reference.revision is not None
        if moved_on or not _same_names(self._reference.case, golden.provenance):
            then = golden.provenance
            recorded = " at ".join(filter(None, (then.named.get("model") or then.model, then.revision)))
            raise HarnessError(
                f"The golden {self.path} is stale: it was recorded from {recorded}, and the case now names another "
                f"model or revision, whose weights are not here. {self._how_to_fix()}"
            )

    def _is_of_this_hub_model(self, file: Path) -> bool:
        try:
            then = load_golden(file).provenance
        except Damaged:
            return False
        return then.revision is not None and _same_names(self._reference.case, then)

    async def record(self, device: str, offers: frozenset[type]) -> Golden:
        """Records for instances with these capabilities. It never does so under an upgrade that is being tested."""
        reference, case = self._reference, self._reference.case
        stays = self.destination.is_relative_to(cache.root()) and not self._settings.goldens
        plan = await recording_plan(reference, self._inputs, offers, stays_in_cache=stays, runs_model=not case.static)
        task = reference.task(record_golden(plan), "recording" if plan.runs_model else "reading the reference")
        task = await reference.with_weights(replace(task, is_slow=plan.runs_model), device)
        async with reference.pool.run(task) as outcome:
            if outcome.failure:
                raise reference.error(outcome.failure, task)
            write_atomically(self.destination, (outcome.output() / GOLDEN_FILE).read_bytes())
        return load_golden(self.destination)

    def _identity(self) -> str:
        """`check` has no `record`, so each state of its model gets a golden of its own."""
        fingerprint, revision = self._reference.fingerprint, self._reference.revision
        if revision and self._reference.assembled:
            return digest([revision, fingerprint["tokenizer"]])[:12]
        return digest([revision, "modules"] if revision and "modules" in fingerprint else revision or fingerprint)[:12]

    def _name(self, identity: str) -> str:
        case = self._reference.case
        name = case.name if case.has_file else f"{case.name}-{self._inputs.digest[:12]}-{identity}"
        name = f"static-{name}" if case.static else name
        size = ".deep-miniature" if self._reference.is_deep else ".miniature" if self._reference.miniature else ""
        return f"{name}{size}.safetensors"

    def _how_to_fix(self) -> str:
        if not self._reference.case.has_file:
            return "Delete it, and it will be recorded anew."
        return f"To record it anew, run: {self._record_command()}"

    def _record_command(self) -> str:
        words = ["harness", "record", *self._reference.case.command[1:]]
        if self._reference.miniature:
            words.append("--miniature")
        if self._reference.is_deep and self._reference.settings.parallel:
            words += ["--parallel", "pipeline"]
        return shlex.join(words + (["--goldens", str(self._settings.goldens)] if self._settings.goldens else []))


def _same_names(case: Case, then: Provenance) -> bool:
    model, revision = case.named["model"] or "", case.named["revision"]
    if revision and len(revision) >= _SHORTEST_COMMIT and (then.revision or "").startswith(revision):
        return model == then.model
    now = {"model": case.named["model"], "revision": revision or "main", "folder": Path(model).name}
    return all(now[key] == (value or "main" if key == "revision" else value) for key, value in then.named.items())
