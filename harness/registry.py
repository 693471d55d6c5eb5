"""The engines, by name. Nothing else outside `harness.engines` knows one."""

import contextlib
import importlib.metadata
import pkgutil
from functools import cache
from pathlib import Path

from harness.artifact import Artifact, ServedByUser
from harness.engine import Engine, EngineOptions, Installation
from harness.support.errors import HarnessError
from harness.support.spelling import nearest
from harness.wire.jobs import BACKEND_ENTRY_POINTS, BackendName

_BUILT_IN = {
    "ctranslate2": "harness.engines.ctranslate2.engine:CTranslate2Engine",
    "transformers": "harness.engines.transformers.engine:TransformersEngine",
    "llama.cpp": "harness.engines.llama_cpp.engine:LlamaCppEngine",
    "onnxruntime": "harness.engines.onnxruntime.engine:OnnxRuntimeEngine",
    "sglang": "harness.engines.sglang.engine:SglangEngine",
}
# Each is tried on a server in turn. One that none of them knows is spoken to in OpenAI's API alone.
DIALECTS = (
    "harness.engines.sglang.dialect:Sglang",
    "harness.engines.vllm.dialect:Vllm",
    "harness.engines.llama_cpp.llama_server:LlamaServer",
    "harness.engines.llama_cpp.ollama:Ollama",
)
SERVER = "server"  # the backend of a variant that has a `url`, and no files that an engine knows
REQUIRED = ("ctranslate2", "transformers")  # the others are extras, and yield their names to users' backends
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
    tasks = ("decoder",)
    searches_beams = False
    installation = Installation()


def find(backend: str) -> Engine:
    """The engine of a variant's `backend`."""
    if backend == SERVER and backend not in _users_backends():
        return RunningServer()
    if backend in REQUIRED:
        return _load(backend)
    return engines()[backend] if backend in engines() and backend not in _users_backends() else UsersBackend(backend)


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
        raise HarnessError(f"The engine {name!r} does not import: {error}. Mend its package, or remove it.") from error
    engine.name = name
    return engine
