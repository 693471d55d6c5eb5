"""The Python and the libraries that a worker runs in."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from harness.install import installed
from harness.support.errors import HarnessError
from harness.support.files import digest


@dataclass(frozen=True, kw_only=True)
class Environment:
    """A set of library versions: a Python, and folders that come before its own packages."""

    python: str = sys.executable
    overlays: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)  # what it should hold
    variables: dict[str, str] = field(default_factory=dict)  # which name what is not a Python package
    build: str = ""  # changes when one of its libraries does, even under the same version
    imports: tuple[str, ...] = ()  # slow ones that its workers need, which their fork server does for them once

    @property
    def identity(self) -> str:
        """The environment's part in the key of a cached result."""
        return digest([[Path(overlay).name for overlay in self.overlays], self.versions, self.variables, self.build])

    def confirm(self, imported: dict[str, str]) -> None:
        """A result must never be shown under a version that did not produce it."""
        for package, found in imported.items():
            wanted = self.versions.get(package, found)
            if Version(found).public != Version(wanted).public:
                raise HarnessError(
                    f"{package} {wanted} was asked for, but the worker imported {found}. "
                    "Check PYTHONPATH, and the variant's `env`."
                )


def environment_of(python: str | None, reported: Sequence[str], others: Sequence[str]) -> Environment:
    """The environment of another Python, or of this one. Results name the versions of the `reported` packages."""
    names = [*reported, *others, "numpy", "safetensors"]
    try:
        line = [python or "", "-P", installed.__file__, *names]
        builds = (
            json.loads(subprocess.check_output(line, stderr=subprocess.PIPE)) if python else installed.builds(names)
        )
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise HarnessError(f"{python} is not a Python that runs here. Correct the variant's `python`.") from error
    if missing := {"numpy", "safetensors"} - builds.keys():
        raise HarnessError(f"A worker needs {' and '.join(sorted(missing))}. Install that beside {python}.")
    versions = {name: builds[name][0] for name in reported if name in builds}
    return Environment(python=python or sys.executable, versions=versions, build=digest(builds))
