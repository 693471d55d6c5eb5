"""The engines, checks and drivers. They stand above the runner, which knows them only from here."""

import contextlib
import importlib.metadata
import pkgutil
from functools import cache
from pathlib import Path

from harness.artifact import Artifact, ServedByUser
from harness.backends.lookup import BACKEND_ENTRY_POINTS
from harness.core.check import Check
from harness.core.roundings import BackendName
from harness.engine import Engine, EngineOptions, Installation
from harness.support.errors import HarnessError
from harness.support.spelling import nearest

_BUILT_IN = {
    "ctranslate2": "harness.engines.ctranslate2.engine:CTranslate2Engine",
    "transformers": "harness.engines.transformers.engine:TransformersEngine",
    "llama.cpp": "harness.engines.llama_cpp.engine:LlamaCppEngine",
    "llama-server": "harness.engines.llama_cpp.server_engine:LlamaServerEngine",
    "onnxruntime": "harness.engines.onnxruntime.engine:OnnxRuntimeEngine",
    "sglang": "harness.engines.sglang.engine:SglangEngine",
    "vllm": "harness.engines.vllm.engine:VllmEngine",
}
# Each is tried on a server in turn. One that none of them knows is spoken to in OpenAI's API alone.
DIALECTS = (
    "harness.engines.sglang.dialect:Sglang",
    "harness.engines.vllm.dialect:Vllm",
    "harness.engines.llama_cpp.llama_server:LlamaServer",
    "harness.engines.llama_cpp.ollama:Ollama",
)
# Each lists the quantized KV caches of a server, which `explain` tries on the reference.
CACHE_TYPES = ("harness.engines.llama_cpp.caches:CACHE_TYPES",)
DRIVERS = "harness.instances.drivers:driver_of"
SERVER = "server"  # the backend of a variant that has a `url`, and no files that an engine knows
REQUIRED = ("ctranslate2", "transformers")  # the others are extras
DEFAULT = "ctranslate2"  # converts for `check`, where neither an artifact nor --engine says which
REFERENCE = "transformers"
_ENTRY_POINTS = "harness.engines"


@cache
def engines() -> dict[str, Engine]:
    added = {point.name: point.value for point in importlib.metadata.entry_points(group=_ENTRY_POINTS)}
    return {name: _load(name) if name in _BUILT_IN else _load(name, added[name]) for name in _BUILT_IN | added}


class UsersBackend(Engine):
    """Stands in for the engine of a backend that is named by its class, or by an entry point."""

    def __init__(self, name: str) -> None:
        self.name = name

    def open(self, path: Path, options: EngineOptions) -> Artifact:
        # It may need no extra for the owner's files, or only have a file of the same name.
        with contextlib.suppress(HarnessError):
            if (owner := owner_of(path)) and owner.name != REFERENCE:
                return ServedByUser(owner.open(path, options))
        return Artifact(path)


class RunningServer(Engine):
    name, title = SERVER, "the server"
    tasks = ("decoder", "encoder")
    searches_beams = False
    installation = Installation()


def find(backend: str) -> Engine:
    """The engine of a variant's `backend`."""
    if backend in _users_backends() and backend in (SERVER, *engines()):
        raise HarnessError(
            f"An installed package registers a backend as {backend!r}, which is the name of one of the harness's own. "
            "Rename that entry point, and name it or its module:Class in the case."
        )
    if backend == SERVER:
        return RunningServer()
    return _load(backend) if backend in _BUILT_IN else engines().get(backend) or UsersBackend(backend)


def checks() -> list[Check]:
    listed: list[Check] = pkgutil.resolve_name("harness.checks:CHECKS")
    return listed


def probe_names() -> list[str]:
    return list(dict.fromkeys(probe.name for check in checks() for probe in check.probes))


def backend_name(engine: Engine) -> BackendName:
    return BackendName(engine.name, engine.backend, tuple(engines()))


def installation_of(package: str) -> Installation:
    installations = (engine.installation for engine in engines().values())
    return next((each for each in installations if each.package == package), Installation(package))


def owner_of(path: Path) -> Engine | None:
    """A folder may have a checkpoint beside its export, and is then the export."""
    owners = [engine for engine in engines().values() if engine.recognises(path)]
    return min(owners, key=lambda engine: engine.name == REFERENCE, default=None)


def for_check(name: str | None, artifact: Path | None) -> Engine:
    if name is None:
        return (artifact and owner_of(artifact)) or find(DEFAULT)
    if name not in engines():
        raise HarnessError(f"There is no engine {name!r}. {nearest(name, list(engines()))}")
    return engines()[name]


@cache
def _users_backends() -> set[str]:
    return importlib.metadata.entry_points(group=BACKEND_ENTRY_POINTS).names


@cache
def _load(name: str, target: str = "") -> Engine:
    try:
        engine: Engine = pkgutil.resolve_name(target or _BUILT_IN[name])()
    except (ImportError, AttributeError) as error:
        raise HarnessError(f"The engine {name!r} does not import: {error}. Fix its package, or remove it.") from error
    engine.name = name
    return engine
