"""Finds a case's golden, tells whether it is stale, and records it."""

import shlex
from pathlib import Path

from harness.case.case import Case
from harness.cluster.pool import Pool
from harness.runner.options import Settings
from harness.runner.reference import Reference
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import digest, refuse_impostor, write_atomically
from harness.trace.golden import Golden, Provenance, load_golden
from harness.trace.store import Damaged
from harness.wire.jobs import RecordGolden, RecordingInputs

_SHORTEST_COMMIT = 7


class GoldenFile:
    def __init__(self, reference: Reference, pool: Pool, settings: Settings) -> None:
        self._reference, self._pool, self._settings = reference, pool, settings
        self._inputs = reference.case.inputs

    @property
    def destination(self) -> Path:
        """The path that a recording is written to. It is never in the package."""
        case = self._reference.case
        own = case.has_file and not case.packaged
        folder = self._settings.goldens or (case.folder.parent / "goldens" if own else cache.root() / "goldens")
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
        """Raises for a golden that is damaged or stale, and for a missing one under --frozen.

        One that was recorded without beams, for another engine, counts as missing. So does a cached one that lacks
        routes, or what a server needs.
        """
        path = self.path
        if not path.exists():
            if self._settings.frozen:
                mend = f"Run: {self._record_command()}" if self._reference.case.has_file else "Run without it once."
                raise HarnessError(f"There is no golden {path}, and --frozen forbids recording one. {mend}")
            return None
        try:
            golden = load_golden(path)
        except Damaged as error:
            refuse_impostor(path)
            raise HarnessError(f"The golden {path} is damaged: {error}. {self._mend()}") from error
        then, now = golden.provenance.fingerprint, self._fingerprint()
        if not golden.declared:
            now.pop("modules", None)  # formats 1 and 2 have nothing of the head
        if changed := [part for part in now if then.get(part) != now[part]]:
            raise HarnessError(f"The golden {path} is stale: the {' and '.join(changed)} changed. {self._mend()}")
        has_no_beams = not golden.beams and golden.facts.task == "decoder" and golden.positions
        lacks_wording = self._reference.case.has_servers and not golden.wording and not self._reference.case.static
        is_lacking = (has_no_beams and self._takes_beams) or (
            (golden.lacks_routes or lacks_wording) and self._is_in_the_cache
        )
        return None if is_lacking and not self._settings.frozen else golden

    @property
    def _is_in_the_cache(self) -> bool:
        return self.path.is_relative_to(cache.root()) and bool(self._reference.fingerprint)

    @property
    def _takes_beams(self) -> bool:
        return any(variant.engine.searches_beams for variant in self._reference.case.variants.values())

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
                f"model or revision, whose weights are not here. {self._mend()}"
            )

    def _is_of_this_hub_model(self, file: Path) -> bool:
        try:
            then = load_golden(file).provenance
        except Damaged:
            return False
        return then.revision is not None and _same_names(self._reference.case, then)

    async def record(self, device: str) -> Golden:
        """Records in the base environment, and never under an upgrade that is being tested."""
        reference, case = self._reference, self._reference.case
        folder, shape = await reference.folder(), await reference.shape()
        model = Path(case.reference.model or "").name if case.local else case.reference.model or "seeded"
        inputs = RecordingInputs(
            prompts=case.prompts,
            own_prompts=case.own_prompts,
            max_new_tokens=case.max_new_tokens,
            long_cap=case.long_cap,
            seeded=reference.seeded,
            audio=list(map(str, case.audio)),
            source_language=case.source_language,
            target_language=case.target_language,
            for_servers=case.has_servers and shape.task == "decoder" and not case.static,
        )
        fingerprint, revision = self._fingerprint(), reference.revision
        provenance = Provenance(
            model=model, revision=revision, fingerprint=fingerprint, named=case.named, versions={}, device=device
        )
        # Where the reference stays near, what only some cells need can wait for them. For a small, dense, seeded
        # model it is quicker to take all at once.
        stays = self.destination.is_relative_to(cache.root()) and not self._settings.goldens
        job = RecordGolden(
            path=str(folder),
            inputs=inputs,
            provenance=provenance,
            every_noise=not (shape.is_large or (stays and shape.experts)) if reference.seeded else not stays,
            checksums=not (stays and shape.is_large),
            beams=self._takes_beams or not (stays and shape.is_large and shape.task == "decoder"),
            static=case.static,
        )
        task = await reference.task_on_weights(job, "reading the reference" if case.static else "recording", device)
        async with self._pool.run(task) as outcome:
            reference.raise_for(outcome.failure, "record")
            write_atomically(self.destination, (outcome.folder / "0" / "golden.safetensors").read_bytes())
        return load_golden(self.destination)

    def _fingerprint(self) -> dict[str, str]:
        return self._reference.fingerprint | {"inputs": digest(self._inputs)}

    def _identity(self) -> str:
        """`check` has no `record`, so each state of its model gets a golden of its own."""
        fingerprint, revision = self._reference.fingerprint, self._reference.revision
        if revision and self._reference.assembled:
            return digest([revision, fingerprint["tokenizer"]])[:12]
        return digest([revision, "modules"] if revision and "modules" in fingerprint else revision or fingerprint)[:12]

    def _name(self, identity: str) -> str:
        case = self._reference.case
        name = case.name if case.has_file else f"{case.name}-{digest(self._inputs)[:12]}-{identity}"
        name = f"static-{name}" if case.static else name
        return f"{name}.miniature.safetensors" if self._reference.miniature else f"{name}.safetensors"

    def _mend(self) -> str:
        if not self._reference.case.has_file:
            return "Delete it, and it will be recorded anew."
        return f"To record it anew, run: {self._record_command()}"

    def _record_command(self) -> str:
        words = ["harness", "record", *self._reference.case.command[1:]]
        if self._reference.miniature:
            words.append("--miniature")
        return shlex.join(words + (["--goldens", str(self._settings.goldens)] if self._settings.goldens else []))


def _same_names(case: Case, then: Provenance) -> bool:
    model, revision = case.named["model"] or "", case.named["revision"]
    if revision and len(revision) >= _SHORTEST_COMMIT and (then.revision or "").startswith(revision):
        return model == then.model
    if then.named:
        return then.named == case.named
    # Format 1 has only a hub model's id and commit, or a folder's last name.
    if "architecture" in then.fingerprint or revision not in (None, "main"):
        return False
    return then.model == (model if then.revision else Path(model).name)
