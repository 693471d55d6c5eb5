"""Environments as layers over the base: one cached folder for each package that differs."""

import hashlib
import importlib.metadata
import sys
from collections.abc import Callable, Sequence
from functools import cache as remembered
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from harness import registry
from harness.cluster.task import Environment
from harness.engine import Engine
from harness.install.index import Index
from harness.matrix.versions import Pin
from harness.runner.environments import base_environment
from harness.support import cache
from harness.support.files import digest, read_json, write_json


class Installer:
    def __init__(self, wheels: Path | None = None, announce: Callable[[str], None] = lambda _: None) -> None:
        self.index, self._announce = Index(wheels), announce

    def releases(self, package: str, bounds: str = "") -> list[str]:
        """Newest first."""
        if engine := _built(package):
            return list(SpecifierSet(bounds).filter(engine.releases()))
        return self.index.releases(package, bounds)

    def environment(self, pins: Sequence[Pin], *, cuda_for: Engine | None = None) -> Environment:
        """Raises `CannotInstall`. `cuda_for` adds the CUDA libraries that this release of the engine was built for."""
        versions = base_environment().versions | {pin.package: pin.version for pin in pins}
        variables: dict[str, str] = {}
        for pin in pins:
            if engine := _built(pin.package):
                variables |= engine.install(pin.version)
        pins = [pin for pin in pins if not _built(pin.package)]
        wanted = [pin.requirement for pin in pins if pin.wheel or not _in_base(pin.package, pin.version)]
        if cuda_for and cuda_for.package in versions:
            wanted += cuda_for.cuda_requirements(versions)
        if not wanted:
            return Environment(versions=versions, variables=variables)
        # A wheel that was built again under the same name is another wheel.
        wheels = {pin.package: pin for pin in pins if pin.wheel}
        contents = {name: _content(pin) for name, pin in wheels.items()}
        kept = [pin.requirement for pin in pins if pin.requirement not in wanted and pin.package != "torch"]
        known = cache.entry("resolutions", digest([sorted(wanted + kept), contents, _base(), sys.version]))
        if not cache.has(known):
            prefer = [f"{name}=={version}" for name, version in _base().items()]
            write_json(known, self.index.resolve(wanted + kept, prefer=prefer))

        overlays = []
        for name, line in sorted(read_json(known).items()):
            version = wheels[name].version if name in wheels else line.partition("==")[2]
            if name in wheels or not _in_base(name, version):
                requirement = wheels[name].requirement if name in wheels else line
                layer = f"{name}-{version}{contents.get(name, '')}"
                overlays.append(str(self.index.installed(layer, requirement, self._announce)))
                versions |= {name: version} if name in versions else {}
        return Environment(overlays=tuple(overlays), versions=versions, variables=variables)


def _built(package: str) -> Engine | None:
    return next((x for x in registry.engines().values() if x.package == package and x.takes_a_build), None)


def _content(pin: Pin) -> str:
    assert pin.wheel
    with pin.wheel.open("rb") as file:
        return "-" + hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _in_base(package: str, version: str) -> bool:
    return package in _base() and Version(version) in (
        Version(_base()[package]),
        Version(Version(_base()[package]).public),
    )


@remembered
def _base() -> dict[str, str]:
    found = reversed(list(importlib.metadata.distributions()))
    return {canonicalize_name(each.name): each.version for each in found if each.name}
