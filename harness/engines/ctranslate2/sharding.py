"""How CTranslate2's tensor parallel is planned and launched, and rehearsed on a CPU through `stand_in.c`."""

import platform
from collections.abc import Iterator
from pathlib import Path

from harness.cluster import launchers
from harness.core.parallel import Parallel
from harness.core.shape import Obstacle, Shape, undivided
from harness.engine import Diagnostic, EngineOptions, Rehearsal, Sharding
from harness.engines.ctranslate2 import stand_in
from harness.install import compiler
from harness.install.index import Index
from harness.protocol import Unsupported
from harness.support.errors import HarnessError

SOURCE = Path(__file__).with_name("stand_in.c")
FLAGS = ("-O2", "-shared", "-fPIC", "-fexceptions")  # the wheel's exceptions pass through it
_LINKED = (*FLAGS, "-ldl")
DTYPES = ("float32", "int8", "int8_float32")


def _no_stand_in() -> str:
    """Why this machine cannot have the stand-in library, with the fix."""
    if platform.machine() != "x86_64":
        return "only CTranslate2's x86-64 wheels have tensor parallel: use such a machine"
    if not compiler.cached(SOURCE, _LINKED).exists() and not compiler.command():
        return "there is no C compiler to build the stand-in library with: install gcc, or set CC"
    return ""


def stand_in_library() -> Path:
    """The library, compiled at first use. Raises `Unsupported`."""
    if why := _no_stand_in():
        raise Unsupported(why)
    try:
        return compiler.library(SOURCE, _LINKED)
    except compiler.CannotCompile as error:
        raise Unsupported(f"cannot build the stand-in library ({error}): install gcc, or set CC") from error


class StandInRehearsal(Rehearsal):
    note = (
        "Rehearsed on the CPU: CTranslate2's own loading, splitting, layers and decoding ran under Open MPI. "
        "Its CUDA kernels, NCCL and half precision did not."
    )

    def obstacle(self, dtype: str, ranks: int) -> str:
        if dtype not in DTYPES:
            return f"{dtype} needs {ranks} GPUs: a rehearsal computes in float32 and int8 only"
        return _no_stand_in()


class TensorParallel(Sharding):
    kinds = (Parallel.TENSOR,)
    rehearsal = StandInRehearsal()

    def tensor_obstacle(self, shape: Shape, options: EngineOptions, ranks: int) -> Obstacle:
        counts = {
            "heads": shape.heads,
            "key/value heads": shape.kv_heads,  # which the engine divides unchecked
            "hidden units": shape.width,
            "feed-forward units": shape.ffn,
        }
        return undivided(counts, ranks)

    def variables(self, *, rehearsed: bool) -> dict[str, str]:
        # On GPUs the library only counts what each rank holds, and the cell can run without it.
        return {stand_in.VARIABLE: str(stand_in_library())} if rehearsed or not _no_stand_in() else {}

    def launcher(self, options: EngineOptions, index: Index) -> launchers.Launcher:
        return launchers.open_mpi(index)

    def diagnostics(self) -> Iterator[Diagnostic]:
        try:
            if mpirun := launchers.find_open_mpi():
                yield Diagnostic("Open MPI", "ok", f"{mpirun.path}: {mpirun.version}")
            else:
                yield Diagnostic(
                    "Open MPI", "absent", "CTranslate2's tensor parallel will use a private one, in the cache."
                )
        except HarnessError as error:
            yield Diagnostic("Open MPI", "broken", str(error))
        if why := _no_stand_in():
            yield Diagnostic("rehearsal", "absent", f"{why}.")
        else:
            yield Diagnostic("rehearsal", "ok", "CTranslate2's tensor parallel can be run without GPUs")
