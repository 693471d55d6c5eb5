"""What the coordinator and the ranks' supervisors tell each other. A worker is known by its folder."""

import json
from dataclasses import dataclass
from pathlib import Path

from harness.cluster.launchers import Launcher
from harness.cluster.task import Ending
from harness.install.environment import Environment


def fork_server_key(environment: Environment, env: dict[str, str], preload: tuple[str, ...]) -> str:
    """Workers with the same key can be forked from one server."""
    return json.dumps([environment.python, environment.overlays, env, preload])


@dataclass(frozen=True, kw_only=True)
class Preload:
    """Starts a fork server ahead of its first worker."""

    folder: Path  # for its log
    environment: Environment
    env: dict[str, str]
    preload: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Start(Preload):
    own_mpi: Launcher | None
    hosts: list[str]  # of all the task's workers
    memory_limit: int | None
    counts_io: bool


@dataclass(frozen=True)
class Stop:
    folder: Path
    examine: bool  # take its stack first


@dataclass(frozen=True)
class Progressed:
    folder: Path
    stage: str
    share: float  # of the job that is done; 0 where it has not said


@dataclass(frozen=True)
class Ended:
    folder: Path
    ending: Ending


Command = Preload | Start | Stop
Event = Progressed | Ended


@dataclass(frozen=True)
class Activity:
    """What a running task is doing, for the display."""

    label: str
    stage: str
    seconds: float
    share: float  # that is done
    left: float | None  # seconds, at the pace so far
    doing: str = ""  # for a step that prepares a cell, such as "converting"
    is_slow: bool = False  # a log hears of it at once
