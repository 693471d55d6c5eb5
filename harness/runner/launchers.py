"""MPI's launchers: which one started us, which one to start, and what their children inherit."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from harness.errors import HarnessError

INSTALL_MPI = "Install your system's MPI, or run: pip install mpich"
INSTALL_OPEN_MPI = "install Open MPI, or set HARNESS_OPENMPI to its mpirun"

_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# A child that keeps these takes itself for a rank of this job as soon as it touches MPI.
_OF_THE_JOB = ("PMI_", "PMIX_", "OMPI_", "ORTE_", "PRTE_", "HYDI_", "HYDRA_", "MPI_LOCAL")
_END_SECONDS = 5
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


@dataclass(frozen=True)
class Launcher:
    path: Path
    version: str

    @property
    def is_open_mpi(self) -> bool:
        return "Open MPI" in self.version or "OpenRTE" in self.version

    def command(self, ranks: int, *, hosts: Sequence[str] = (), forward: Sequence[str] = ()) -> list[str]:
        command = [str(self.path), "-n", str(ranks)]
        if self.is_open_mpi:
            # Bound to one core, a rank would hand that one core down to its workers.
            command += ["--oversubscribe", "--bind-to", "none"] + ["--allow-run-as-root"] * (os.geteuid() == 0)
        if set(hosts) - {socket.gethostname()}:
            command += ["--host", ",".join(f"{name}:{count}" for name, count in Counter(hosts).items())]
            command += [word for name in (*forward, "LD_LIBRARY_PATH") for word in ("-x", name)]
        return command

    def with_library(self, env: dict[str, str]) -> dict[str, str]:
        """Lets a program that opens libmpi.so.40 by name find this launcher's own."""
        own = [str(path.parent) for path in self.path.resolve().parents[1].glob("lib*/libmpi.so.40")]
        return env | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*own, env.get("LD_LIBRARY_PATH")]))}


def launched_size() -> int:
    """How many ranks the launcher says that it started; 0 outside an MPI job."""
    return next((int(os.environ[name]) for name in _SIZES if os.environ.get(name, "").isdigit()), 0)


def outside_mpi(env: Mapping[str, str]) -> dict[str, str]:
    inside = any(name in env for name in _SIZES)
    return {name: value for name, value in env.items() if not (inside and name.startswith(_OF_THE_JOB))}


def find_mpirun() -> Launcher:
    """Beside this Python first, which is also where mpi4py looks for its library."""
    for path in _candidates("mpirun", "mpiexec"):
        return _launcher(path)
    raise HarnessError(f"More than one rank needs MPI, and there is no mpirun. {INSTALL_MPI}")


def find_open_mpi() -> Launcher | None:
    if not (named := os.environ.get("HARNESS_OPENMPI")):
        return next((x for x in map(_launcher, _candidates("mpirun", "mpirun.openmpi")) if x.is_open_mpi), None)
    if not (path := shutil.which(named)) or not _launcher(Path(path)).is_open_mpi:
        raise HarnessError(f"HARNESS_OPENMPI is {named}, which is not Open MPI's mpirun. Correct it, or unset it.")
    return _launcher(Path(path).absolute())


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


def end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_END_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    if process.stdin:
        process.stdin.close()


def _candidates(*names: str) -> Iterator[Path]:
    for folder in (str(Path(sys.executable).parent), *os.get_exec_path()):
        yield from (Path(path) for name in names if (path := shutil.which(name, path=folder)))


@cache
def _launcher(path: Path) -> Launcher:
    answer = subprocess.run([path, "--version"], capture_output=True, text=True, env=outside_mpi(os.environ))
    return Launcher(path, " ".join(answer.stdout.split()[:5]))
