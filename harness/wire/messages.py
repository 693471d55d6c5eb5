"""What a worker is told, and what it answers. Both cross as pickles, so they hold only plain values."""

import math
import pickle
import time
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from harness.support.files import read_json, write_atomically, write_json

R_co = TypeVar("R_co", covariant=True)

ASSIGNMENT, RESULT = "assignment.pickle", "result.pickle"
SHARE = "done: "  # starts a line of progress that is no stage


@dataclass(frozen=True, kw_only=True)
class Job(Generic[R_co]):
    """The arguments of one piece of work, which returns an `R_co`."""

    module: ClassVar[str]  # of harness.worker.jobs; its `run` does the work
    keeps_threads: ClassVar[bool] = False  # it takes its planned threads, however busy the machine is
    remote_code: bool = False  # whether a model's own code may run
    streamed: bool = False  # whether the reference's matrices stay in their files


@dataclass(frozen=True, kw_only=True)
class Context:
    """One worker's place. `folder` is its own, for all that it writes."""

    folder: Path
    rank: int
    ranks: int
    threads: int
    device: str
    shared_gpu: bool
    timeout: float
    env: dict[str, str] = field(default_factory=dict)

    def progress(self, stage: str) -> None:
        """Tells the supervisor that the worker is alive, and what it does."""
        with (self.folder / "progress").open("a") as file:
            print(stage, file=file)

    def share_done(self, share: float) -> None:
        """Reports the share of the job that is done, from 0 to 1. The display works out the time left from it."""
        self.progress(f"{SHARE}{share:.3f}")

    def gather(self, name: str, value: Any, seconds: float = math.inf) -> list[Any] | None:
        """Every rank's value of this name. None if one of them has not given its own in time."""
        files, deadline = [self.folder.parent / str(x) / name for x in range(self.ranks)], time.monotonic() + seconds
        write_json(files[self.rank], value)
        while not all(file.exists() for file in files):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.005)
        return list(map(read_json, files))

    def __reduce__(self) -> tuple[Any, ...]:
        # A Path's pickle names a private module that differs between versions of Python.
        return _context, (vars(self) | {"folder": str(self.folder)},)


def _context(values: dict[str, Any]) -> Context:
    return Context(folder=Path(values.pop("folder")), **values)


@dataclass(frozen=True)
class Assignment:
    job: Job[object]
    context: Context
    import_paths: tuple[str, ...]
    packages: tuple[str, ...]  # whose versions the worker reports, if it imports them


class FailureKind(StrEnum):
    CRASH = "crash"
    HANG = "hang"
    OOM = "oom"
    USER = "user"  # a wrong call or case
    IMPORT = "import"  # a library that is installed does not import
    DISK = "disk"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    reason: str
    details: str = ""
    exception: str = ""  # its type, where the worker raised one


@dataclass(frozen=True, kw_only=True)
class Result:
    value: Any = None
    failure: Failure | None = None
    versions: dict[str, str]
    time: float


def write(path: Path, message: Assignment | Result) -> None:
    write_atomically(path, pickle.dumps(message, protocol=5))


def read_assignment(folder: Path) -> Assignment:
    assignment: Assignment = pickle.loads((folder / ASSIGNMENT).read_bytes())
    return assignment


def read_result(folder: Path) -> Result | None:
    return pickle.loads(path.read_bytes()) if (path := folder / RESULT).exists() else None
