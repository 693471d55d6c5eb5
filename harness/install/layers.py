"""Environments as layers over the base: one cached folder for each package that differs."""

import hashlib
import importlib.metadata
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache as remembered
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from harness.install.environment import Environment
from harness.install.index import Index
from harness.support import cache
from harness.support.files import digest, read_json, write_json


@dataclass(frozen=True)
class Pin:
    package: str
    version: str
    wheel: Path | None = None

    @property
    def requirement(self) -> str:
        return f"{self.package} @ {self.wheel.as_uri()}" if self.wheel else f"{self.package}=={self.version}"

    @property
    def label(self) -> str:
        return f"{self.version} (wheel)" if self.wheel else self.version


def layered(base: Environment, pins: Sequence[Pin], index: Index, more: Sequence[str] = ()) -> Environment:
    """The base with these releases, and `more` requirements, over it. Raises `CannotInstall`."""
    versions = base.versions | {pin.package: pin.version for pin in pins}
    wanted = [*(pin.requirement for pin in pins if pin.wheel or not _in_base(pin.package, pin.version)), *more]
    if not wanted:
        return replace(base, versions=versions)

    # A wheel that was built again under the same name is another wheel.
    wheels = {pin.package: pin for pin in pins if pin.wheel}
    contents = {name: _content(pin) for name, pin in wheels.items()}
    kept = [pin.requirement for pin in pins if pin.requirement not in wanted and pin.package != "torch"]
    resolution = cache.entry(cache.Kind.RESOLUTIONS, digest([sorted(wanted + kept), contents, _base(), sys.version]))
    if not cache.has(resolution):
        prefer = [f"{name}=={version}" for name, version in _base().items()]
        write_json(resolution, index.resolve(wanted + kept, prefer=prefer))

    overlays = []
    for name, line in sorted(read_json(resolution).items()):
        version = wheels[name].version if name in wheels else line.partition("==")[2]
        if name in wheels or not _in_base(name, version):
            requirement = wheels[name].requirement if name in wheels else line
            overlays.append(str(index.installed(f"{name}-{version}{contents.get(name, '')}", requirement)))
            versions |= {name: version} if name in versions else {}
    return replace(base, overlays=(*overlays, *base.overlays), versions=versions)


def _content(pin: Pin) -> str:
    assert pin.wheel
    with pin.wheel.open("rb") as file:
        return "-" + hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _in_base(package: str, version: str) -> bool:
    installed = _base().get(package)
    return installed is not None and Version(version) in (Version(installed), Version(Version(installed).public))


@remembered
def _base() -> dict[str, str]:
    found = reversed(list(importlib.metadata.distributions()))
    return {canonicalize_name(each.name): each.version for each in found if each.name}
