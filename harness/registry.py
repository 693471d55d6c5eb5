"""The engines, by name. Nothing else outside `harness.engines` knows one."""

import importlib.metadata
import pkgutil
from functools import cache
from pathlib import Path

from harness.engine import Engine
from harness.support.errors import HarnessError
from harness.support.spelling import nearest

_BUILT_IN = {
    "ctranslate2": "harness.engines.ctranslate2.engine:CTranslate2Engine",
    "transformers": "harness.engines.transformers.engine:TransformersEngine",
    "llama.cpp": "harness.engines.llama_cpp.engine:LlamaCppEngine",
    "onnxruntime": "harness.engines.onnxruntime.engine:OnnxRuntimeEngine",
}
REQUIRED = ("ctranslate2", "transformers")  # the others are extras, and yield their names to users' backends
DEFAULT = "ctranslate2"  # converts for `check`, where neither an artifact nor --engine says which
_ENTRY_POINTS = "harness.engines"


@cache
def engines() -> dict[str, Engine]:
    targets = {point.name: point.value for point in importlib.metadata.entry_points(group=_ENTRY_POINTS)}
    return {name: _load(name) for name in _BUILT_IN} | {
        x: _load(x, y) for x, y in targets.items() if x not in _BUILT_IN
    }


@cache
def registered_backends() -> dict[str, str]:
    return {point.name: point.value for point in importlib.metadata.entry_points(group="harness.backends")}


def find(backend: str) -> Engine:
    """The engine of a variant's `backend`. Any other name is a bare backend, and gets the defaults."""
    if backend in REQUIRED:
        return _load(backend)
    if backend in engines() and backend not in registered_backends():
        return engines()[backend]
    bare = Engine()
    bare.name = bare.backend = backend
    return bare


def owner_of(path: Path) -> Engine | None:
    return next((engine for engine in engines().values() if engine.recognises(path)), None)


def for_check(name: str | None, artifact: Path | None) -> Engine:
    if name is None:
        return (artifact and owner_of(artifact)) or find(DEFAULT)
    if name not in engines():
        raise HarnessError(f"There is no engine {name!r}. {nearest(name, list(engines()))}")
    return engines()[name]


@cache
def _load(name: str, target: str = "") -> Engine:
    try:
        engine: Engine = pkgutil.resolve_name(target or _BUILT_IN[name])()
    except (ImportError, AttributeError) as error:
        raise HarnessError(f"The engine {name!r} does not import: {error}. Mend its package, or remove it.") from error
    engine.name = name
    return engine
