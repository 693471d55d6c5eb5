"""Starts a server's program on loopback, and watches it. It stays in the worker's process group, which the fork
server ends whatever becomes of the worker."""

import contextlib
import json
import os
import re
import signal as signals
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from harness.core.finding import Verdict
from harness.core.instance import RankState
from harness.instances.server.connection import Connection, Refused, ServerFault
from harness.instances.server.launching import Launch
from harness.protocol import Loaded
from harness.support.errors import HarnessError
from harness.support.linux import die_with_parent, oom_kills
from harness.support.spelling import size
from harness.support.urls import KEY_VARIABLE

HOST = "127.0.0.1"
_POLL_SECONDS, _CURVE_SECONDS = 0.05, 0.5
_GROWTH = 8 << 20  # bytes
_LOG_LINES = 40
_OF_PARSING = re.compile("jinja|template|reasoning|tool_call|tool_choice|pars|special|prefill|grammar")


class _Killed(ServerFault):
    """A rank was killed from outside, so an error in the log is only what the others made of that."""


class ServerProcess:
    """A `LaunchedServer`. A subclass gives its command, and says how its ranks and its errors are known."""

    title: str
    ready_route = "/v1/models"
    usage_error: re.Pattern[str]  # its first group says what is wrong with a flag
    error: re.Pattern[str]  # a line of its log that says why it ended

    def __init__(self, launch: Launch) -> None:
        self.launch, self.folder, self.port = launch, Path(launch.folder), _free_port()
        self.options = {key.replace("-", "_"): value for key, value in launch.load.options.items()}
        self.url, self._log = f"http://{HOST}:{self.port}", self.folder / "server.log"
        self._ranks: dict[int, psutil.Process] = {}
        self._seen: set[psutil.Process] = set()
        self._curves: list[list[tuple[float, int]]] = [[] for _ in range(launch.load.ranks)]
        self._fault: ServerFault | None = None
        self._closing, self._oom_kills, self._started = threading.Event(), oom_kills(), time.monotonic()
        line, variables = self.command(), self.variables()
        with self._log.open("wb") as log:
            self._server = subprocess.Popen(
                line, env=variables, stdout=log, stderr=log, cwd=self.working_folder, preexec_fn=die_with_parent
            )
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @property
    def working_folder(self) -> Path:
        return self.folder

    def command(self) -> list[str]:
        raise NotImplementedError

    def variables(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if name not in (KEY_VARIABLE, "LOCAL_RANK")}

    def rank_of(self, process: psutil.Process) -> int | None:
        """By default its own process is its one rank."""
        return 0 if process.pid == self._server.pid else None

    def held_by(self, rank: int) -> dict[str, Any]:
        """What that rank has told of its weights, under the names of `Loaded`."""
        return {}

    def patience(self) -> float:
        """For how long it may now show no progress, while it starts."""
        return self.launch.load.timeout

    def is_noise(self, line: str) -> bool:
        return False

    def write_puppet(self, folder: Path) -> Path:
        """Writes a puppet with the tokenizer and the template of the served model. Returns its path."""
        raise NotImplementedError

    def puppet_options(self) -> dict[str, Any]:
        """The user's flags that bear on parsing. The others may not suit a puppet."""
        return {key: value for key, value in self.options.items() if _OF_PARSING.search(key) and "chunk" not in key}

    def wait(self) -> None:
        seen, since = (0, 0), time.monotonic()
        while not self._is_ready():
            if self._fault:
                raise self._fault
            processes = self._processes()
            now = self._log.stat().st_size, sum(map(_resident, processes)) // _GROWTH
            if now != seen:
                seen, since = now, time.monotonic()
                self.launch.progress("")
            if time.monotonic() > since + (patience := self.patience()):
                raise ServerFault(Verdict.HANG, f"makes no progress for {patience:g} s while it starts")
            time.sleep(2 * _POLL_SECONDS)

    def ranks(self) -> list[RankState]:
        return [
            RankState(loaded=Loaded(computed=self.launch.load.dtype, **self.held_by(rank)), curve=curve)
            for rank, curve in enumerate(self._curves)
        ]

    def cause_of(self, fault: ServerFault) -> tuple[ServerFault, str]:
        time.sleep(4 * _POLL_SECONDS)  # a request can break before the watcher has seen why
        log = self._log.read_text(errors="replace")
        if wrong := self.usage_error.search(log):
            raise HarnessError(f"{self.title} refuses the `load` table: {wrong[1][:200]}")
        lines = [line for line in log.splitlines() if not self.is_noise(line)]
        tail = "\n".join(line[:300] for line in lines[-_LOG_LINES:])
        if self._fault:
            raised = self.error.search("\n".join(lines)) if not isinstance(self._fault, _Killed) else None
            is_oom = raised and "out of memory" in raised[0].lower()
            reason = str(self._fault.reason) + (f": {raised[0][:300]}" if raised else "")
            return ServerFault(Verdict.OOM if is_oom else self._fault.verdict, reason), tail
        states = "; ".join(f"rank {rank} is {_state(x)}" for rank, x in sorted(self._ranks.items()))
        # A stage that raises can leave the others waiting.
        raised = self.error.search("\n".join(lines[-_LOG_LINES:])) if fault.verdict is Verdict.HANG else None
        said = (f": {states}" if states else "") + (f". Its log has: {raised[0][:300]}" if raised else "")
        return ServerFault(fault.verdict, f"{self.title} {fault.reason}{said}"), tail

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self._kill()

    def _is_ready(self) -> bool:
        with contextlib.suppress(ServerFault, Refused):
            return Connection(self.url, 0.4).get(self.ready_route) is not None  # too short to wait out a 503
        return False

    def _watch(self) -> None:
        while not self._closing.wait(_POLL_SECONDS):
            if fault := self._look():
                self._fault = fault
                time.sleep(4 * _POLL_SECONDS)  # for its last words
                self._kill()
                return

    def _look(self) -> ServerFault | None:
        for process in self._processes() if len(self._ranks) < len(self._curves) else ():
            with contextlib.suppress(psutil.Error):
                if (rank := self.rank_of(process)) is not None:
                    self._ranks[rank] = process
        seconds, limit = round(time.monotonic() - self._started, 2), self.launch.memory_limit
        for rank, process in self._ranks.items():
            used, curve = _anonymous(process), self._curves[rank]
            if used and (not curve or seconds > curve[-1][0] + _CURVE_SECONDS or used > curve[-1][1] + _GROWTH):
                curve.append((seconds, used))
            if limit and used > limit:
                return ServerFault(Verdict.OOM, f"{self._name(rank)} went over the case's limit of {size(limit)}")
        ended = {rank: _signal_of(x) for rank, x in self._ranks.items() if _state(x) == "gone"}
        for rank, signal in sorted(ended.items(), key=lambda pair: not pair[1]):
            if oom_kills() > self._oom_kills:
                return _Killed(Verdict.OOM, f"the kernel killed {self._name(rank)} for memory")
            # Where a rank raises, its server kills the others. One that aborts has said why.
            if signal and len(ended) == 1:
                kind = ServerFault if signal == signals.SIGABRT else _Killed
                return kind(Verdict.CRASH, f"{self._name(rank)} was killed by signal {signal}")
            return ServerFault(Verdict.CRASH, f"{self._name(rank)} ended")
        if (status := self._server.poll()) is not None:
            return ServerFault(Verdict.CRASH, f"{self.title} exited with status {status}")
        return None

    def _name(self, rank: int) -> str:
        return self.title if self._ranks[rank].pid == self._server.pid else f"{self.title}'s rank {rank}"

    def _processes(self) -> list[psutil.Process]:
        """Its own, and those that have left it as orphans. Another server of this worker has others."""
        with contextlib.suppress(psutil.Error):
            if self._server.returncode is None:
                own = psutil.Process(self._server.pid)
                self._seen |= {own, *own.children(recursive=True)}
        return list(self._seen)

    def _kill(self) -> None:
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._server.wait()


def as_text(value: object) -> str:
    """A flag's value."""
    return json.dumps(value) if isinstance(value, dict | list) else str(value)


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _anonymous(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        memory = process.memory_info()
        return int(memory.rss - memory.shared)
    return 0


def _resident(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0


def _state(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error):
        names = {
            psutil.STATUS_ZOMBIE: "gone",
            psutil.STATUS_STOPPED: "stopped by a signal",
            psutil.STATUS_RUNNING: "busy",
        }
        return names.get(process.status(), "idle")
    return "gone"


def _signal_of(process: psutil.Process) -> int:
    """The signal that ended a process which its parent has not yet waited for, or 0."""
    with contextlib.suppress(OSError, ValueError):
        return int(Path(f"/proc/{process.pid}/stat").read_text().split()[-1]) & 0x7F
    return 0
