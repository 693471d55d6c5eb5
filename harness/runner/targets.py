"""What a variant runs: the reference's checkpoint, an artifact of the user's, a conversion, or a server."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.artifact import Artifact
from harness.case.schema import Variant
from harness.engine import CONVERTER, Converter
from harness.install.environment import Environment
from harness.runner.environments import Libraries
from harness.runner.reference import Reference
from harness.support import cache
from harness.support.errors import HarnessError
from harness.support.files import stamp
from harness.wire.jobs import Convert
from harness.wire.messages import Failure
from harness.wire.shape import Needs, Shape


class ConversionFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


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
        """Makes it first, if need be. Raises `ConversionFailed`."""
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


class Url(Target):
    """A running server whose files are not at hand."""

    is_users, has_own_files = True, False

    async def open(self, reference: Reference, libraries: Libraries) -> Artifact:
        return Artifact(Path(os.devnull))


class Conversion(Target):
    def __init__(self, variant: Variant, converter: Converter) -> None:
        self.variant, self._converter = variant, converter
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
        source, environment = await reference.folder(), self.environment(libraries)
        job = Convert(converter=self._converter.function, path=str(source), options=self._options(reference))
        path = self._path(reference, libraries)
        memory = self.needs(await reference.shape()).host
        task = replace(reference.task(job, "converting"), environment=environment, memory=memory)
        if failure := await reference.cached(path, task, "model"):
            raise ConversionFailed(failure)
        if path not in self._opened:
            self._opened[path] = self.variant.engine.open(path, self.variant)
        return self._opened[path]

    def is_made(self, reference: Reference, libraries: Libraries) -> bool:
        return self._path(reference, libraries).exists()

    def _path(self, reference: Reference, libraries: Libraries) -> Path:
        files, identity = stamp(self._files(reference).values()), self.environment(libraries).identity
        how = [self._converter.function, self._options(reference), files, identity]
        return cache.result("conversions", reference.fingerprint, how)

    def _options(self, reference: Reference) -> dict[str, Any]:
        return self.variant.convert | {key: str(file) for key, file in self._files(reference).items()}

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
    if variant.url:
        return Url(variant)
    converter = variant.engine.converter
    return Conversion(variant, converter) if converter else ReferenceCheckpoint(variant)
