"""A job for one worker, or for one a rank, and how it ended."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from harness.cluster.launchers import Launcher
from harness.core.failures import Failure
from harness.core.step import OUTPUT_FOLDER, VALUE, Job, ReferenceFiles, Result, read
from harness.install.environment import Environment

R = TypeVar("R")


@dataclass(frozen=True, kw_only=True)
class Task(Generic[R]):
    job: Job[R]
    label: str  # of the model or the cell
    doing: str = ""  # for a step that prepares one, such as "converting"
    is_slow: bool = False  # a log hears of it at once
    is_lasting: bool = True  # whether its result may be cached beyond this run
    reference: ReferenceFiles | None = None
    remote_code: bool = False  # whether a model's own code may run
    keeps_threads: bool = False  # it takes its planned threads, however busy the machine is
    environment: Environment = field(default_factory=Environment)
    preload: tuple[str, ...] = ()  # what the fork server imports ahead
    env: dict[str, str] = field(default_factory=dict)
    import_paths: tuple[str, ...] = ()
    timeout: float
    ranks: int = 1
    device: str = "cpu"
    own_mpi: Launcher | None = None  # starts the workers, where they call MPI_Init themselves
    counts_io: bool = True  # whether reading and writing count as progress
    memory: int = 0  # expected, a rank
    memory_limit: int | None = None  # enforced, a rank

    @property
    def title(self) -> str:
        return f"{self.label}: {self.doing}" if self.doing else self.label


@dataclass(frozen=True, kw_only=True)
class Ending:
    """What one rank's supervisor saw."""

    result: Result | None = None
    code: int | None = None  # negative for a signal; none if the worker never started
    time: float = 0
    stage: str = ""
    stopped: bool = False  # by us
    over_limit: bool = False
    kernel_killed: bool = False
    state: str = ""  # when it was stopped for hanging: "busy", "idle" or "stopped"
    stack: str = ""
    log: str = ""
    curve: list[tuple[float, int]] = field(default_factory=list)  # seconds, anonymous bytes


@dataclass(frozen=True)
class Outcome(Generic[R]):
    folder: Path  # with one folder for each rank
    endings: list[Ending]
    failure: Failure | None
    seconds: float

    def output(self, rank: int = 0) -> Path:
        return self.folder / str(rank) / OUTPUT_FOLDER

    def values(self) -> list[R]:
        """Each rank's value. They can be read for as long as the folder lasts."""
        return [read(self.output(rank) / VALUE) for rank in range(len(self.endings))]

    @property
    def versions(self) -> dict[str, str]:
        return next((dict(ending.result.versions) for ending in self.endings if ending.result), {})
