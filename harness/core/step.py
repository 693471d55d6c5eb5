"""A step: a typed function that runs in a worker. Calling one gives a `Job`, which the runner sends there.

Arguments and results cross as pickles. A step's module has to import without a model library, so the step imports
those itself.
"""

import io
import math
import pickle
import pkgutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path, PosixPath
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from harness.core.failures import Failure
from harness.support.files import read_json, write_atomically, write_json

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)

ASSIGNMENT, RESULT, OUTPUT_FOLDER, VALUE = "assignment.pickle", "result.pickle", "output", "value.pickle"
SHARE, PROBE = "done: ", "probe: "  # these start the lines of progress that give a share, and a probe's name


@dataclass(frozen=True)
class ReferenceFiles:
    path: str
    streamed: bool  # whether its matrices stay in their files
    loads_lazily: bool = False  # whether it is also streamed in the steps that this does not slow down


@dataclass(frozen=True, kw_only=True)
class Context:
    """One worker's place in a job. Nothing in it is part of the key of a cached result."""

    folder: Path
    rank: int
    ranks: int
    threads: int
    device: str
    shared_gpu: bool
    timeout: float
    env: dict[str, str] = field(default_factory=dict)
    reference: ReferenceFiles | None = None  # for a step that loads the reference

    @property
    def output(self) -> Path:
        """The folder for the files that the step makes. They are cached along with its value."""
        (path := self.folder / OUTPUT_FOLDER).mkdir(exist_ok=True)
        return path

    @property
    def reference_path(self) -> str:
        assert self.reference, "the step was started without the reference"
        return self.reference.path

    def progress(self, stage: str = "") -> None:
        """Tells the supervisor that the worker is alive, and what it does."""
        with (self.folder / "progress").open("a") as file:
            print(stage, file=file)

    def share_done(self, share: float) -> None:
        """Reports the share of the job that is done, from 0 to 1. The display works out the time left from it."""
        self.progress(f"{SHARE}{share:.3f}")

    def gather(self, name: str, value: Any, seconds: float = math.inf) -> list[Any] | None:
        """Every rank's value of this name. None if one of them has not given its own in time."""
        files, deadline = [self.folder.parent / str(x) / name for x in range(self.ranks)], time.monotonic() + seconds
        write_json(files[self.rank], value, durable=False)
        while not all(file.exists() for file in files):
            if time.monotonic() > deadline:
                return None
            time.sleep(0.005)
        return list(map(read_json, files))


@dataclass(frozen=True)
class Job(Generic[R_co]):
    """One call of a step, which returns an `R_co`."""

    module: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, context: Context) -> R_co:
        called: Step[..., R_co] = pkgutil.resolve_name(f"{self.module}:{self.name}")
        return called.function(context, *self.args, **self.kwargs)

    def key(self) -> Any:
        """The call as a JSON value. A dataclass's field with `compare=False` is no part of it."""
        return _plain(self)


@dataclass(frozen=True)
class Step(Generic[P, R_co]):
    function: Callable[Concatenate[Context, P], R_co]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Job[R_co]:
        return Job(self.function.__module__, self.function.__name__, args, kwargs)


def step(function: Callable[Concatenate[Context, P], R_co]) -> Step[P, R_co]:
    """Makes a step of a module's function whose first parameter is the `Context`."""
    return Step(function)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        own = {each.name: _plain(getattr(value, each.name)) for each in fields(value) if each.compare}
        return [type(value).__module__, type(value).__name__, own]
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Path) else value


@dataclass(frozen=True)
class Assignment:
    """What a worker is told."""

    job: Job[object]
    context: Context
    import_paths: tuple[str, ...]
    packages: tuple[str, ...]  # whose versions the worker reports, if it imports them
    remote_code: bool  # whether a model's own code may run
    keeps_threads: bool


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a worker's step ended. Its value lies in the output folder, so that no supervisor has to load it."""

    failure: Failure | None = None
    versions: dict[str, str]
    time: float


def write(path: Path, value: object) -> None:
    pickler = pickle.Pickler(content := io.BytesIO(), protocol=5)
    # A Path's own pickle names a private module that differs between versions of Python.
    pickler.dispatch_table = {PosixPath: lambda each: (_path, (str(each),))}
    pickler.dump(value)
    write_atomically(path, content.getvalue(), durable=path.name == VALUE)  # only a value is cached


def _path(text: str) -> Path:
    return Path(text)


def read(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def read_result(folder: Path) -> Result | None:
    return read(path) if (path := folder / RESULT).exists() else None
