"""Runs one job in this process, and leaves its result in the rank's folder."""

import faulthandler
import importlib.metadata
import importlib.util
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from harness.core.failures import failure_of
from harness.core.step import ASSIGNMENT, RESULT, VALUE, Assignment, Result, read, write
from harness.core.worker import threads
from harness.support import blocks, trust

_LIBRARIES = ("transformers", "tokenizers", "torch", "numpy")


def main(folder: Path) -> NoReturn:
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, (folder / "stack").open("w"))

    assignment: Assignment = read(folder / ASSIGNMENT)
    context = assignment.context
    if not assignment.keeps_threads:
        context = replace(context, threads=threads.usable(context.threads))
    os.environ.update(context.env)
    trust.remote_code, blocks.threads = assignment.remote_code, context.threads
    sys.path.extend(assignment.import_paths)
    context.progress("starting")
    failure = None
    try:
        write(context.output / VALUE, assignment.job.run(context))
    except Exception as error:
        traceback.print_exc()
        failure = failure_of(error)
    write(folder / RESULT, Result(failure=failure, versions=imported_versions(assignment.packages), time=time.time()))
    sys.stdout.flush()
    sys.stderr.flush()
    # The interpreter's own shutdown takes a second with torch, and can wait for a dead rank.
    os._exit(0)


def imported_versions(packages: Iterable[str] = ()) -> dict[str, str]:
    """The versions of the reference's libraries and of these packages, as far as this process has imported them."""
    versions = {}
    for package in dict.fromkeys([*packages, *_LIBRARIES]):
        module = sys.modules.get(name := package.replace("-", "_"))
        # The module's own word comes first: another copy on the path may have been imported.
        if version := getattr(module, "__version__", None):
            versions[package] = str(version)
        elif module or (package not in _LIBRARIES and _imported_by_another_name(package, name)):
            versions[package] = importlib.metadata.version(package)
    return versions


def _imported_by_another_name(package: str, name: str) -> bool:
    if name in sys.modules or importlib.util.find_spec(name):
        return False
    files = [file for found in importlib.metadata.distributions(name=package) for file in found.files or ()]
    return any(file.parts[0].partition(".")[0] in sys.modules for file in files)
