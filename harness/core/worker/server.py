"""Forks workers, and writes down how each one ended.

The server imports, and nothing else: threads, CUDA and MPI would not survive a fork.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

from harness.core.worker import process
from harness.support.files import write_json
from harness.support.linux import die_with_parent


def serve(modules: list[str]) -> None:
    """Reads one rank's folder a line, with more modules to import, until the supervisor closes the pipe or dies."""
    _import(modules)
    for line in sys.stdin:
        folder, more = json.loads(line)
        _import(more)
        _fork(Path(folder))


def _import(modules: list[str]) -> None:
    gc.disable()  # collecting while importing torch and transformers takes a fifth of the time
    for name in modules:
        # The job that needs the module will fail on it again, and that failure is reported.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def run_mpi_rank(task: Path) -> None:
    die_with_parent(signal.SIGTERM)
    _fork(task / os.environ["OMPI_COMM_WORLD_RANK"])


def _fork(folder: Path) -> None:
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            die_with_parent(signal.SIGKILL)
            process.main(folder)
        finally:
            os._exit(1)

    def end_group(*_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)

    def end_all(*_: object) -> None:
        end_group()
        os._exit(1)

    signal.signal(signal.SIGTERM, end_all)
    write_json(folder / "pid.json", pid, durable=False)
    _, status = os.waitpid(pid, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_group()  # whatever the worker started
    write_json(folder / "exit.json", {"code": os.waitstatus_to_exitcode(status), "time": time.time()}, durable=False)
