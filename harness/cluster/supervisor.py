"""One rank's part: start a worker, watch it, and end it. A rank never runs a model itself."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

import psutil

from harness.cluster import launchers
from harness.cluster.commands import Command, Ended, Event, Preload, Progressed, Start, fork_server_key
from harness.cluster.task import Ending
from harness.core.step import SHARE, read_result
from harness.support.files import read_json
from harness.support.linux import die_with_parent, oom_kills

_BOOT = str(Path(__file__).parents[1] / "core" / "worker" / "boot.py")
_MOST_SERVERS = 4  # one with torch holds about 300 MiB
_LOG_LINES = 60
_LOG_BYTES = 8 << 10
_DUMP_BYTES = 64 << 10
_CURVE_POINTS = 200
_GROWTH = 8 << 20  # bytes of new memory or of I/O that count as progress
_KILL_SECONDS = 3
_BUSY_SECONDS = 0.3


class Supervisor:
    def __init__(self) -> None:
        self._servers: dict[str, subprocess.Popen[bytes]] = {}
        self._worker: _Worker | None = None

    def handle(self, command: Command) -> None:
        if isinstance(command, Start):
            self._worker = _Worker(command, self._launch(command))
        elif isinstance(command, Preload):
            self._server(command)
        elif self._worker and self._worker.folder == command.folder:
            self._worker.stop(examine=command.examine)

    def poll(self) -> list[Event]:
        if not (worker := self._worker):
            return []
        events: list[Event] = [Progressed(worker.folder, worker.stage, worker.share)] if worker.progressed() else []
        if ending := worker.ending():
            self._worker = None
            events.append(Ended(worker.folder, ending))
        return events

    def close(self) -> None:
        if self._worker:
            self._worker.stop(examine=False)
            self._worker.ending()
        for server in self._servers.values():
            _end(server)
        self._servers.clear()

    def _launch(self, start: Start) -> subprocess.Popen[bytes] | None:
        folder, python = start.folder, start.environment.python
        if mpirun := start.own_mpi:
            if folder.name != "0":
                return None  # the first rank's mpirun starts all of them
            command = mpirun.command(len(start.hosts), hosts=start.hosts, forward=[*start.env, "PYTHONPATH"])
            command += [python, _BOOT, "rank", str(folder.parent)]
            return _spawn(command, mpirun.nested_variables(_worker_variables(start), start.hosts), folder / "log")
        server = self._server(start)
        assert server.stdin
        with contextlib.suppress(BrokenPipeError):  # a server that died shows as a worker that never started
            server.stdin.write(json.dumps([str(folder), start.environment.imports]).encode() + b"\n")
        return server

    def _server(self, asked: Preload) -> subprocess.Popen[bytes]:
        python = asked.environment.python
        key = fork_server_key(asked.environment, asked.env, asked.preload)
        server = self._servers.pop(key, None)
        if not server or server.poll() is not None:
            server = _spawn([python, _BOOT, "serve", *asked.preload], _worker_variables(asked), asked.folder / "log")
        self._servers[key] = server
        if len(self._servers) > _MOST_SERVERS:
            _end(self._servers.pop(next(iter(self._servers))))
        return server


class _Worker:
    """Known only by the files in its folder, so that it is watched alike whoever started it."""

    def __init__(self, start: Start, launcher: subprocess.Popen[bytes] | None) -> None:
        self.folder, self.stage = start.folder, ""
        self._launcher, self._own_mpi = launcher, bool(start.own_mpi)
        self._limit, self._counts_io = start.memory_limit, start.counts_io
        self._process: psutil.Process | None = None
        self._started, self._oom_kills = time.monotonic(), oom_kills()
        self._seen = {"progress": 0, "memory": 0, "io": 0}
        self._curve: list[tuple[float, int]] = []
        self._interval, self.share = 0.02, 0.0
        self._found: dict[str, Any] = {}
        self._deadline: float | None = None

    def progressed(self) -> bool:
        """A stage or a request counts, and so does memory that a long load is still taking."""
        grew = False
        with contextlib.suppress(FileNotFoundError), (self.folder / "progress").open() as file:
            file.seek(self._seen["progress"])
            if lines := file.read():
                self._seen["progress"], grew = file.tell(), True
                for line in filter(None, lines.splitlines()):
                    if line.startswith(SHARE):
                        self.share = float(line.removeprefix(SHARE))
                    else:
                        self.stage = line
        if not (process := self._find()):
            return grew
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            self._note_memory(memory.rss - memory.shared)
            counters = process.io_counters() if self._counts_io else None
            now = {"memory": memory.rss, "io": counters.read_chars + counters.write_chars if counters else 0}
            for name, value in now.items():
                if value > self._seen[name] + _GROWTH:
                    self._seen[name], grew = value, True
        return grew

    def stop(self, *, examine: bool) -> None:
        if self._deadline or (self.folder / "exit.json").exists():
            return
        self._found["stopped"] = True
        if examine:
            self._examine()
        self._kill()

    def ending(self) -> Ending | None:
        launcher_ended = self._launcher is not None and self._launcher.poll() is not None
        exited = self.folder / "exit.json"
        if not exited.exists():
            if not launcher_ended and not (self._deadline and time.monotonic() > self._deadline):
                return None
            self._kill()
            _end(self._launcher)
        how: dict[str, Any] = read_json(exited) if exited.exists() else {"code": None, "time": time.time()}
        result = read_result(self.folder)
        if self._own_mpi and self._launcher and not launcher_ended:
            # mpirun is this rank's to end, but the other ranks get the time to say how they ended.
            self._deadline = self._deadline or time.monotonic() + _KILL_SECONDS
            if time.monotonic() < self._deadline:
                return None
            _end(self._launcher)
        killed = how["code"] == -signal.SIGKILL and not self._found
        return Ending(
            result=result,
            code=how["code"],
            time=result.time if result else how["time"],
            stage=self.stage,
            kernel_killed=killed and oom_kills() > self._oom_kills,
            log=_tail(self.folder / "log"),
            curve=self._curve,
            **self._found,
        )

    def _find(self) -> psutil.Process | None:
        if not self._process and (path := self.folder / "pid.json").exists():
            with contextlib.suppress(psutil.Error, OSError):
                self._process = psutil.Process(read_json(path))
                # Short of memory, the kernel should take the worker and leave its supervisor.
                Path(f"/proc/{self._process.pid}/oom_score_adj").write_text("1000")
        return self._process

    def _note_memory(self, used: int) -> None:
        seconds = time.monotonic() - self._started
        over = self._limit and used > self._limit and not self._deadline
        if used and (over or not self._curve or seconds > self._curve[-1][0] + self._interval):
            self._curve.append((round(seconds, 2), used))
        if over:
            self._found["over_limit"] = True
            self._kill()
        elif len(self._curve) > _CURVE_POINTS:
            pairs = zip(self._curve[::2], self._curve[1::2], strict=False)
            self._curve = [max(pair, key=lambda point: point[1]) for pair in pairs]
            self._interval *= 2

    def _examine(self) -> None:
        self._found["state"] = "not started"
        if not (process := self._find()):
            return
        with contextlib.suppress(psutil.Error, OSError):
            if process.status() == psutil.STATUS_STOPPED:
                self._found["state"] = "stopped by a signal"
                return
            process.send_signal(signal.SIGUSR1)
            self._found["state"] = "busy" if process.cpu_percent(_BUSY_SECONDS) > 25 else "idle"
            self._found["stack"] = (self.folder / "stack").read_text(errors="replace").strip()

    def _kill(self) -> None:
        process = self._find()
        self._deadline = self._deadline or time.monotonic() + (_KILL_SECONDS if process else 0)
        if process:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _worker_variables(start: Preload) -> dict[str, str]:
    overlays = start.environment.overlays
    env: dict[str, str] = launchers.outside_mpi(os.environ) | start.env
    defaults = {
        "OPENBLAS_NUM_THREADS": "1",  # numpy's pool would be threads in the fork server
        # A thread that spins while it waits takes the core from the one that it waits for, on a busy machine.
        "GOMP_SPINCOUNT": "2000",
        "KMP_BLOCKTIME": "0",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or an import that asks for a GPU starts CUDA before the fork
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
    }
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*overlays, env.get("PYTHONPATH")]))
    # NVIDIA's wheels put their libraries where the loader does not look.
    if cuda := [str(path) for overlay in overlays for path in Path(overlay).glob("nvidia/*/lib")]:
        env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [*cuda, env.get("LD_LIBRARY_PATH")]))
    return defaults | env


def _spawn(command: list[str], env: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    with log.open("ab") as file:
        # In a group of its own, so that Ctrl-C reaches only the rank, which then ends it in order.
        return subprocess.Popen(
            command,
            preexec_fn=die_with_parent,
            env=env,
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            bufsize=0,
            process_group=0,
        )


def _end(process: subprocess.Popen[bytes] | None) -> None:
    if process:
        launchers.end(process)


def _tail(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _DUMP_BYTES))
        # Python dumps a fatal signal's stack last, and innermost first, so there the start is what matters.
        log, heading, stack = file.read().decode(errors="replace").partition("Current thread 0x")
        innermost = (heading + stack).partition("\n\n")[0].splitlines()[: _LOG_LINES // 2]
        return "\n".join((log[-_LOG_BYTES:].splitlines() + innermost)[-_LOG_LINES:])
    return ""
