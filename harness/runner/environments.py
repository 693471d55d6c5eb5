"""The Pythons and libraries that workers run in, and what their fork servers import ahead."""

import importlib.metadata
import json
import subprocess
from functools import cache

from harness import registry
from harness.cluster.task import Environment
from harness.support.errors import HarnessError

WITHOUT_TORCH = ("harness.worker.jobs.cell",)
_REFERENCE = (
    "harness.worker.jobs.record",
    "transformers.modeling_utils",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)


def with_torch() -> tuple[str, ...]:
    """One fork server serves the reference, every converter, and the cells that need torch."""
    return (
        *WITHOUT_TORCH,
        *_REFERENCE,
        *(x for engine in registry.engines().values() for x in engine.converter_imports),
    )


def _watched() -> list[str]:
    packages = [engine.package for engine in registry.engines().values() if engine.package]
    return list(dict.fromkeys([*packages, "transformers", "torch"]))


@cache
def base_environment() -> Environment:
    versions = {}
    for package in _watched():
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
    return Environment(python=python, versions={name: held[name] for name in _watched() if name in held})
