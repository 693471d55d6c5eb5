"""The Pythons and libraries that workers run in, and what their fork servers import ahead."""

from dataclasses import dataclass, field, replace
from functools import cache

from harness import registry
from harness.case.schema import Variant
from harness.install.environment import Environment, environment_of
from harness.install.index import Index

WITHOUT_TORCH = ("harness.checks", "harness.instances.server.instance", "harness.reference.fetch")
_REFERENCE = (
    *(f"harness.reference.{name}" for name in ("recorder", "rounded", "describe", "seed", "unread_keys")),
    "transformers.modeling_utils",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)
_FOR_THE_REFERENCE = ("tokenizers", "sentencepiece", "accelerate", "peft", "bitsandbytes", "compressed-tensors")


def with_torch() -> tuple[str, ...]:
    """One fork server serves the reference, every converter, and the cells that need torch."""
    converters = [engine.converter for engine in registry.engines().values() if engine.converter]
    return (*WITHOUT_TORCH, *_REFERENCE, *(module for converter in converters for module in converter.imports))


@cache
def base_environment(python: str | None = None) -> Environment:
    """The libraries that are installed beside this Python, or beside a variant's."""
    installations = [engine.installation for engine in registry.engines().values()]
    reported = [*(each.package for each in installations if each.package), "transformers", "torch"]
    return environment_of(python, reported, [*(x for each in installations for x in each.imports), *_FOR_THE_REFERENCE])


def base_with_build(runtime: Environment) -> Environment:
    """The base environment, for a job that needs the reference's libraries and also calls an engine's build."""
    base = base_environment()
    return replace(base, variables=runtime.variables, build=base.build + runtime.build, imports=runtime.imports)


@dataclass(frozen=True, kw_only=True)
class Libraries:
    """The environments that convert and that run. A matrix has many; a plain run has the base."""

    converter: Environment = field(default_factory=base_environment)
    runtime: Environment = field(default_factory=base_environment)
    asked: dict[str, str] = field(default_factory=dict)  # the version of each axis of a matrix
    options: tuple[str, ...] = ()  # the options of `harness matrix` that ask for those
    uninstallable: str = ""
    index: Index = field(default_factory=Index)  # where exporters and a private Open MPI come from

    def for_converting(self, variant: Variant) -> Environment:
        return base_environment(variant.python) if variant.python else self.converter

    def for_running(self, variant: Variant) -> Environment:
        base = base_environment(variant.python) if variant.python else self.runtime
        return variant.engine.installation.environment(variant, base)
