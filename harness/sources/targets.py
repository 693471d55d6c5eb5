"""The files that a variant runs: the reference's checkpoint, an artifact of the user's, or a conversion."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.artifact import Artifact
from harness.backends.converting import convert
from harness.case.schema import Variant
from harness.cluster.task import Task
from harness.core.shape import Needs, Shape
from harness.core.step import ReferenceFiles
from harness.engine import CONVERTER, Converter
from harness.install.environment import Environment
from harness.sources.environments import Libraries
from harness.sources.reference import Reference
from harness.support.errors import HarnessError
from harness.support.files import digest, stamp


class Target:
    is_users = False  # it exists before the run, so it needs no reference, and may be of any model
    has_own_files = True  # other than the reference's

    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    @property
    def type_name(self) -> str:
        """That of its artifact, as far as it is known before it is made."""
        return ""

    def check(self, case: str, name: str) -> None:
        """Raises HarnessError for what is wrong before any cell runs. Takes the names of its case and variant."""

    def needs(self, shape: Shape) -> Needs:
        """The memory and disk that making it takes."""
        return Needs()

    def size(self, shape: Shape) -> int:
        """The bytes of its own files."""
        return self.needs(shape).disk

    def is_made(self, reference: Reference, libraries: Libraries) -> bool:
        return True

    def environment(self, libraries: Libraries) -> Environment:
        """The environment that makes the target, and whose transformers tokenizes for it."""
        return libraries.for_converting(self.variant)

    def versions(self, libraries: Libraries) -> dict[str, str]:
        """The versions that make it."""
        return {}

    async def open(self, reference: Reference, libraries: Libraries) -> Artifact:
        """Makes it first, if need be. Raises `StepFailed`."""
        raise NotImplementedError


class ReferenceCheckpoint(Target):
    has_own_files = False

    async def open(self, reference: Reference, libraries: Libraries) -> Artifact:
        return Artifact(await reference.folder())


class UsersArtifact(Target):
    is_users = True

    @cached_property
    def _artifact(self) -> Artifact:
        return self.variant.engine.open(Path(self.variant.path or ""), self.variant)

    @cached_property
    def type_name(self) -> str:
        return self._artifact.type_name()

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in self._artifact.files() if file.is_file())

    def size(self, shape: Shape) -> int:
        return self.bytes

    def check(self, case: str, name: str) -> None:
        if not self._artifact.path.exists():
            raise HarnessError(f"{case}: there is no {self.variant.path}, which the variant {name!r} names.")

    async def open(self, reference: Reference, libraries: Libraries) -> Artifact:
        return self._artifact


class Conversion(Target):
    def __init__(self, variant: Variant, converter: Converter, options: dict[str, Any]) -> None:
        """`options` is the converter's table."""
        self.variant, self._converter = variant.model_copy(update={"path": None, "convert": options}), converter
        self._opened: dict[Path, Artifact] = {}  # a matrix has one for each converter

    @property
    def type_name(self) -> str:
        return self._converter.type_name(self.variant.convert)

    def needs(self, shape: Shape) -> Needs:
        return self._converter.needs(shape, self.variant)

    def environment(self, libraries: Libraries) -> Environment:
        return self._converter.environment(self.variant, super().environment(libraries), libraries.index)

    def versions(self, libraries: Libraries) -> dict[str, str]:
        package, held = self.variant.engine.installation.package, self.environment(libraries).versions
        version = held.get(package, "")
        return {f"{package}.{CONVERTER}": version, package: version, "transformers": held.get("transformers", "")}

    async def open(self, reference: Reference, libraries: Libraries) -> Artifact:
        source = ReferenceFiles(str(await reference.folder()), streamed=False)
        memory = self.needs(await reference.shape()).host
        task = replace(self._task(reference, libraries), reference=source, memory=memory, is_slow=True)
        path = await reference.steps.folder(task) / "model"
        if path not in self._opened:
            self._opened[path] = self.variant.engine.open(path, self.variant)
        return self._opened[path]

    def is_made(self, reference: Reference, libraries: Libraries) -> bool:
        return reference.steps.entry(self._task(reference, libraries)).exists()

    def _task(self, reference: Reference, libraries: Libraries) -> Task[None]:
        files = self._files(reference)
        options = self.variant.convert | {key: str(file) for key, file in files.items()}
        job = convert(self._converter.function, options, digest([reference.fingerprint, stamp(files.values())]))
        return reference.task(job, "converting", self.environment(libraries))

    def _files(self, reference: Reference) -> dict[str, Path]:
        """The files that the `convert` table names."""
        case, options = reference.case, self.variant.convert
        files = {key: case.folder / str(options[key]) for key in self._converter.file_options if key in options}
        for key, file in files.items():
            if not file.is_file():
                raise HarnessError(f"{case.name}: there is no file {file}, which `convert.{key}` names.")
        return files


def target_of(variant: Variant) -> Target:
    if variant.path:
        return UsersArtifact(variant)
    converter = variant.engine.converter
    return Conversion(variant, converter, variant.convert) if converter else ReferenceCheckpoint(variant)
