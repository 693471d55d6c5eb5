"""A job for one worker, or for one a rank, and how it ended."""

import importlib.metadata
import json
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from packaging.version import Version

from harness.errors import HarnessError
from harness.runner.launchers import Launcher

_WATCHED = ("ctranslate2", "transformers", "torch")

# What a fork server imports ahead. A CTranslate2 cell never pays for torch.
LIGHT = ("harness.worker.jobs.cell",)
HEAVY = (
    *LIGHT,
    "harness.worker.jobs.record",
    "transformers.modeling_utils",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "ctranslate2.converters",
)


@dataclass(frozen=True, kw_only=True)
class Environment:
    """A set of library versions: a Python, and folders that come before its own packages."""

    python: str = sys.executable
    overlays: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)  # what it should hold

    def confirm(self, imported: dict[str, str]) -> None:
        """A result must never be shown under a version that did not produce it."""
        for package, found in imported.items():
            wanted = self.versions.get(package, found)
            if Version(found).public != Version(wanted).public:
                raise HarnessError(
                    f"{package} {wanted} was asked for, but the worker imported {found}. "
                    "Check PYTHONPATH, and the variant's `env`."
                )


@cache
def base_environment() -> Environment:
    versions = {}
    for package in _WATCHED:
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        if found:
            versions[package] = found.version
    return Environment(versions=versions)


@cache
def environment_of(python: str) -> Environment:
    script = "import importlib.metadata as m, json; print(json.dumps({d.name: d.version for d in m.distributions()}))"
    try:
        held = json.loads(subprocess.run([python, "-c", script], capture_output=True, check=True).stdout)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise HarnessError(f"{python} is not a Python that runs here. Correct the variant's `python`.") from error
    if missing := {"numpy", "safetensors"} - set(held):
        raise HarnessError(f"A worker needs {' and '.join(sorted(missing))}. Install that beside {python}.")
    return Environment(python=python, versions={name: held[name] for name in _WATCHED if name in held})


@dataclass(frozen=True, kw_only=True)
class Task:
    kind: str  # a module of harness.worker.jobs
    label: str
    arguments: dict[str, Any]
    environment: Environment = field(default_factory=base_environment)
    preload: tuple[str, ...] = HEAVY
    env: dict[str, str] = field(default_factory=dict)
    import_paths: tuple[str, ...] = ()
    timeout: float
    ranks: int = 1
    device: str = "cpu"
    every_gpu: bool = False
    own_mpi: Launcher | None = None  # starts the workers, where they call MPI_Init themselves
    remote_code: bool = False
    memory: int = 0  # expected, a rank
    memory_limit: int | None = None  # enforced, a rank


@dataclass(frozen=True, kw_only=True)
class Ending:
    """What one rank's supervisor saw."""

    result: dict[str, Any] | None = None  # as the worker wrote it
    code: int | None = None  # negative for a signal; none if the worker never started
    time: float = 0
    stage: str = ""
    stopped: bool = False  # by us
    over_limit: bool = False
    kernel_killed: bool = False
    state: str = ""  # when it was stopped for hanging: "busy", "idle" or "stopped"
    stack: str = ""
    log: str = ""
    curve: list[tuple[float, int]] = field(default_factory=list)  # seconds, anonymous bytes


@dataclass(frozen=True)
class Failure:
    kind: str  # "crash", "hang", "oom", "user", "import", "disk" or "unsupported"
    reason: str
    details: str = ""
    exception: str = ""  # its type, where the worker raised one


@dataclass(frozen=True)
class Outcome:
    folder: Path  # with one folder for each rank
    endings: list[Ending]
    failure: Failure | None
    seconds: float

    @property
    def values(self) -> list[Any]:
        return [ending.result["value"] for ending in self.endings if ending.result]

    @property
    def versions(self) -> dict[str, str]:
        return next((dict(ending.result["versions"]) for ending in self.endings if ending.result), {})


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.0f} MiB"
