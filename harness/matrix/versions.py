"""Packages and versions as the user names them. Only what parses here reaches the installer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import InvalidName, InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from harness import registry
from harness.engine import CONVERTER, RUNTIME
from harness.support.errors import HarnessError

_LAST = re.compile(r"last[: -]?([1-9]\d?)")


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


@dataclass(frozen=True)
class Newest:
    """The last `count` releases, which only the index can name."""

    count: int


Axes = dict[str, list[Pin | Newest]]


def roles_of(package: str) -> tuple[str, str] | None:
    """The axes that set an engine's converter and its runtime apart."""
    if any(engine.package == package and engine.converter for engine in registry.engines().values()):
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
    return parse_axes(
        ((name, [x for x in text.lstrip("=").split(",") if x.strip()]) for name, _, text in pairs), Path.cwd()
    )
