"""Runs one job in this process, and leaves its result in the rank's folder."""

import errno
import faulthandler
import importlib
import importlib.metadata
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from harness.errors import BrokenLibrary, HarnessError
from harness.files import read_json, write_json
from harness.protocol import Unsupported
from harness.worker import trust

_LIBRARIES = ("ctranslate2", "transformers", "tokenizers", "torch", "numpy")
_OUT_OF_MEMORY = ("out of memory", "bad_alloc", "allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")


@dataclass(frozen=True, kw_only=True)
class Context:
    """Where this worker stands. `folder` is its own, for all that it writes."""

    folder: Path
    rank: int
    ranks: int
    threads: int
    device: str
    shared_gpu: bool
    timeout: float

    def progress(self, stage: str) -> None:
        """Tells the supervisor that the worker is alive, and what it does."""
        with (self.folder / "progress").open("a") as file:
            print(stage, file=file)


def main(folder: Path) -> NoReturn:
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, (folder / "stack").open("w"))

    job = read_json(folder.parent / "job.json")
    place = job["places"][int(folder.name)]
    os.environ.update(place.pop("env"))
    trust.remote_code = job["remote_code"]
    sys.path.extend(job["import_paths"])
    context = Context(folder=folder, rank=int(folder.name), ranks=len(job["places"]), **place)
    context.progress("starting")
    try:
        module = importlib.import_module(f"harness.worker.jobs.{job['kind']}")
        result = {"value": module.run(context, **job["arguments"])}
    except Exception as error:
        traceback.print_exc()
        result = {"error": _kind(error), "message": describe_error(error), "exception": type(error).__name__}
    versions = imported_versions() | _others_imported([name for name in job["packages"] if name not in _LIBRARIES])
    write_json(folder / "result.json", result | {"versions": versions, "time": time.time()})
    sys.stdout.flush()
    sys.stderr.flush()
    # The interpreter's own shutdown takes a second with torch, and can wait for a dead rank.
    os._exit(0)


def imported_versions() -> dict[str, str]:
    modules: dict[str, Any] = {name: sys.modules.get(name) for name in _LIBRARIES}
    return {name: str(module.__version__) for name, module in modules.items() if hasattr(module, "__version__")}


def _others_imported(packages: list[str]) -> dict[str, str]:
    def is_imported(package: str) -> bool:
        return any(file.parts[0].partition(".")[0] in sys.modules for file in importlib.metadata.files(package) or ())

    return {name: importlib.metadata.version(name) for name in packages if is_imported(name)}


def describe_error(error: BaseException) -> str:
    if isinstance(error, HarnessError | Unsupported):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY)


def is_disk_full(error: BaseException) -> bool:
    """By the system's own words, as libraries wrap the OSError in errors of their own."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def _kind(error: Exception) -> str:
    if is_disk_full(error):
        return "disk"
    if isinstance(error, BrokenLibrary):
        return "import"
    if isinstance(error, HarnessError):
        return "user"
    if isinstance(error, Unsupported):
        return "unsupported"
    return "oom" if is_out_of_memory(error) else "crash"
