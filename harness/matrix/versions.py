"""Packages and versions as the user names them, and their environments. Only what parses here is installed."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import InvalidName, InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from harness import registry
from harness.engine import CONVERTER, RUNTIME, Installation
from harness.install.environment import Environment
from harness.install.index import Index
from harness.install.layers import Pin, layered
from harness.sources.environments import base_environment
from harness.support.errors import HarnessError

_LAST = re.compile(r"last[: -]?([1-9]\d?)")


@dataclass(frozen=True)
class Newest:
    """The last `count` releases, which only the index can name."""

    count: int


Axes = dict[str, list[Pin | Newest]]


def roles_of(package: str) -> tuple[str, str] | None:
    """The axes that set an engine's converter and its runtime apart."""
    if any(engine.installation.package == package and engine.converter for engine in registry.engines().values()):
        return f"{package}.{CONVERTER}", f"{package}.{RUNTIME}"
    return None


def axis_name(text: str) -> str:
    package, dot, _ = (name := text.strip().lower()).partition(".")
    if dot and (roles := roles_of(package)):
        if name not in roles:
            raise HarnessError(f"{text!r} is no axis. Did you mean {' or '.join(roles)}?")
        return name
    try:
        return canonicalize_name(name, validate=True)
    except InvalidName:
        raise HarnessError(f"{text!r} is not a package name.") from None


def package_of(axis: str) -> str:
    return axis.partition(".")[0]  # a package's canonical name has no dot


def role_of(axis: str) -> str:
    return axis.partition(".")[2]


def parse_version(axis: str, text: str, folder: Path) -> Pin | Newest:
    package, text = package_of(axis), text.strip()
    if text.lower() == "latest":
        return Newest(1)
    if match := _LAST.fullmatch(text.lower()):
        return Newest(int(match[1]))
    try:
        if not text.endswith(".whl"):
            return Pin(package, str(Version(text)))
        wheel = (folder / Path(text).expanduser()).resolve()
        name, version, _, _ = parse_wheel_filename(wheel.name)
    except (InvalidVersion, InvalidWheelFilename):
        raise HarnessError(
            f"{text!r} is not a version of {package}. Give one such as 4.9.4, latest, last:3, or a wheel."
        ) from None
    if name != package or not wheel.is_file():
        raise HarnessError(f"There is no wheel of {package} at {wheel}.")
    return Pin(package, str(version), wheel)


def parse_axes(named: Iterable[tuple[str, Sequence[str]]], folder: Path) -> Axes:
    axes: Axes = {}
    for text, versions in named:
        axis = axis_name(text)
        axes.setdefault(axis, []).extend(parse_version(axis, version, folder) for version in versions)
    for package in (package_of(axis) for axis in axes if role_of(axis) and package_of(axis) in axes):
        roles = f"{package}.{CONVERTER} and {package}.{RUNTIME}"
        raise HarnessError(f"{package} sets converter and runtime together. Vary it, or {roles}.")
    return axes


def parse_vary(options: Sequence[str]) -> Axes:
    pairs = [option.partition("=") for option in options]
    for option, (_, _, versions) in zip(options, pairs, strict=True):
        if not versions.strip(", ="):
            raise HarnessError(f"--vary {option} names no version. Write --vary PACKAGE=V1,V2.")
    named = [(name, [x for x in text.lstrip("=").split(",") if x.strip()]) for name, _, text in pairs]
    return parse_axes(named, Path.cwd())


def releases_of(package: str, index: Index, bounds: str = "") -> list[str]:
    """A package's releases, newest first."""
    return registry.installation_of(package).releases(index, bounds)


def environment_with(pins: Sequence[Pin], index: Index, *, cuda_for: Installation | None = None) -> Environment:
    """Raises `CannotInstall`. `cuda_for` adds the CUDA libraries that this release of an engine was built for."""
    base, wheels = base_environment(), []
    base = replace(base, versions=base.versions | {pin.package: pin.version for pin in pins})
    for pin in pins:
        if variables := registry.installation_of(pin.package).install_build(pin.version):
            base = replace(base, variables=base.variables | variables)
        else:
            wheels.append(pin)
    version = cuda_for and base.versions.get(cuda_for.package)
    return layered(base, wheels, index, cuda_for.cuda_requirements(version) if cuda_for and version else ())
