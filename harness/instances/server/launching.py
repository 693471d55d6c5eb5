"""What the harness needs of a server that it starts itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from harness.core.instance import RankState
from harness.instances.server.connection import ServerFault
from harness.protocol import Load


@dataclass(frozen=True)
class Launch:
    """The argument of a launched server's constructor."""

    load: Load
    folder: str  # for its log, and whatever else it writes
    case_folder: str  # where the paths in its flags start from
    longest: int  # the most tokens that a request will have
    memory_limit: int | None  # of one rank
    progress: Callable[[str], None] = field(repr=False)


class LaunchedServer(Protocol):
    url: str

    def wait(self) -> None:
        """Returns once the server listens. Raises `ServerFault`."""

    def ranks(self) -> list[RankState]: ...

    def cause_of(self, fault: ServerFault) -> tuple[ServerFault, str]:
        """What its processes show of a fault that a request met, and the end of its log."""

    def write_puppet(self, folder: Path) -> Path: ...

    def puppet_options(self) -> dict[str, Any]: ...

    def close(self) -> None:
        """Ends all of its processes."""
