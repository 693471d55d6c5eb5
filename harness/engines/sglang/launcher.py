"""Starts SGLang from this worker's environment, and watches its ranks. It stays in the worker's process group,
which the fork server ends whatever becomes of the worker."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil  # SGLang needs it too

from harness.core.finding import Verdict
from harness.core.instance import RankState
from harness.instances.server.connection import ServerFault
from harness.instances.server.launching import Launch
from harness.protocol import Loaded, Unsupported
from harness.support.errors import HarnessError
from harness.support.files import read_json
from harness.support.linux import die_with_parent, oom_kills
from harness.support.spelling import size
from harness.support.urls import KEY_VARIABLE

# These need none of SGLang's compiled kernels, which exist for few CPUs. A variant's `load` table overrules them.
_ON_A_CPU = {"attention_backend": "torch_native", "sampling_backend": "pytorch", "grammar_backend": "none"}
_ON_A_CPU_TOO = {"disable_overlap_schedule": True}
_LEAST_CACHE = 4096  # tokens; by default it would take all of a CPU host's memory
_RANK_TITLE = re.compile(r"sglang::scheduler(?:.*_TP(\d+))?")
_RAISED = re.compile(r"^(?:\w+\.)*\w*(?:Error|Exception)\b.*", re.M)
_POLL_SECONDS, _CURVE_SECONDS, _IMPORT_SECONDS = 0.05, 0.5, 180
_GROWTH = 8 << 20  # bytes
_LOG_LINES = 40


class _Killed(ServerFault):
    """A rank was killed from outside, so an exception in the log is only what the others made of that."""


class SglangServer:
    def __init__(self, launch: Launch) -> None:
        load = launch.load
        if load.dtype.startswith("int8"):
            raise Unsupported(
                "SGLang's dtypes are float32, float16 and bfloat16. A quantized checkpoint goes in `path`"
            )
        if load.shared_gpu:
            raise Unsupported("SGLang needs a GPU for each rank")
        self._launch, self._folder = launch, Path(launch.folder)
        self._log, self._port = self._folder / "sglang.log", _free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._ranks: dict[int, psutil.Process] = {}
        self._curves: list[list[tuple[float, int]]] = [[] for _ in range(load.ranks)]
        self._fault: ServerFault | None = None
        self._closing, self._oom_kills, self._started = threading.Event(), oom_kills(), time.monotonic()
        (self._folder / "hook").mkdir()
        shutil.copy(Path(__file__).with_name("rank.py"), self._folder / "hook" / "harness_rank.py")
        with self._log.open("wb") as log:
            line = [sys.executable, "-m", "sglang.launch_server", *flags(self._options())]
            self._server = subprocess.Popen(
                line, env=self._variables(), stdout=log, stderr=log, cwd=self._folder, preexec_fn=die_with_parent
            )
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def wait(self) -> None:
        seen, since = (0, 0), time.monotonic()
        while not self._is_listening():
            if self._fault:
                raise self._fault
            now = self._log.stat().st_size, sum(map(_anonymous, self._processes())) // _GROWTH
            if now != seen:
                seen, since = now, time.monotonic()
                self._launch.progress("")
            patience = max(self._launch.load.timeout, 0 if any(self._folder.glob("rank-*.json")) else _IMPORT_SECONDS)
            if time.monotonic() > since + patience:
                raise ServerFault(Verdict.HANG, f"makes no progress for {patience:g} s while it starts")
            time.sleep(4 * _POLL_SECONDS)

    def ranks(self) -> list[RankState]:
        ranks = []
        for rank, curve in enumerate(self._curves):
            held = read_json(file) if (file := self._folder / f"rank-{rank}.json").exists() else {}
            held.pop("pid", None)
            ranks.append(RankState(loaded=Loaded(computed=self._launch.load.dtype, **held), curve=curve))
        return ranks

    def cause_of(self, fault: ServerFault) -> tuple[ServerFault, str]:
        time.sleep(4 * _POLL_SECONDS)  # a request can break before the watcher has seen why
        log = self._log.read_text(errors="replace")
        if wrong := re.search(r"error: (unrecognized arguments.*|argument .*)", log):
            raise HarnessError(f"SGLang refuses the `load` table: {wrong[1][:200]}")
        lines = [line for line in log.splitlines() if "Ignore import error" not in line]
        tail = "\n".join(line[:300] for line in lines[-_LOG_LINES:])
        if self._fault:
            raised = _RAISED.search("\n".join(lines)) if not isinstance(self._fault, _Killed) else None
            is_oom = raised and "out of memory" in raised[0].lower()
            reason = str(self._fault.reason) + (f": {raised[0][:300]}" if raised else "")
            return ServerFault(Verdict.OOM if is_oom else self._fault.verdict, reason), tail
        states = "; ".join(f"rank {rank} is {_state(x)}" for rank, x in sorted(self._ranks.items()))
        return ServerFault(fault.verdict, f"SGLang {fault.reason}" + (f": {states}" if states else "")), tail

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self._kill()

    def _options(self) -> dict[str, Any]:
        load = self._launch.load
        hook = {"target_modules": ["*"], "hook_factory": "harness_rank:report", "config": {"folder": str(self._folder)}}
        options: dict[str, Any] = {"skip_server_warmup": True, "watchdog_timeout": 2 * load.timeout + 60}
        if load.device == "cpu":
            options |= _ON_A_CPU | _ON_A_CPU_TOO | {"max_total_tokens": max(_LEAST_CACHE, 2 * self._launch.longest)}
        options |= {key.replace("-", "_"): value for key, value in load.options.items()}
        options["forward_hooks"] = [hook, *options.get("forward_hooks", [])]
        ours = {"model_path": load.path, "dtype": load.dtype, "tp_size": load.ranks, "device": load.device}
        return options | ours | {"host": "127.0.0.1", "port": self._port}

    def _variables(self) -> dict[str, str]:
        ranks, cpus, defaults = self._launch.load.ranks, sorted(os.sched_getaffinity(0)), {}
        if self._launch.load.device == "cpu":
            # By itself it wants a NUMA node for each rank.
            cores = "|".join(",".join(map(str, cpus[x::ranks] or [cpus[x % len(cpus)]])) for x in range(ranks))
            defaults = {
                "SGLANG_USE_CPU_ENGINE": "1",
                "TORCH_COMPILE_DISABLE": "1",
                "SGLANG_CPU_OMP_THREADS_BIND": cores,
            }
        path = os.pathsep.join(filter(None, [str(self._folder / "hook"), os.environ.get("PYTHONPATH")]))
        unwanted = (KEY_VARIABLE, "LOCAL_RANK", "PYTHONDONTWRITEBYTECODE")  # it would compile itself at every start
        return defaults | {x: y for x, y in os.environ.items() if x not in unwanted} | {"PYTHONPATH": path}

    def _is_listening(self) -> bool:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port), timeout=1):
            return True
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
                if found := _RANK_TITLE.match(" ".join(process.cmdline())):
                    self._ranks[int(found[1] or 0)] = process
        seconds, limit = round(time.monotonic() - self._started, 2), self._launch.memory_limit
        for rank, process in self._ranks.items():
            used, curve = _anonymous(process), self._curves[rank]
            if used and (not curve or seconds > curve[-1][0] + _CURVE_SECONDS or used > curve[-1][1] + _GROWTH):
                curve.append((seconds, used))
            if limit and used > limit:
                return ServerFault(Verdict.OOM, f"SGLang's rank {rank} went over the case's limit of {size(limit)}")
        ended = {rank: _signal_of(x) for rank, x in self._ranks.items() if _state(x) == "gone"}
        for rank, signal in sorted(ended.items(), key=lambda pair: not pair[1]):
            if oom_kills() > self._oom_kills:
                return _Killed(Verdict.OOM, f"the kernel killed SGLang's rank {rank} for memory")
            # Where a rank raises, SGLang itself kills the others.
            if signal and len(ended) == 1:
                return _Killed(Verdict.CRASH, f"SGLang's rank {rank} was killed by signal {signal}")
            return ServerFault(Verdict.CRASH, f"SGLang's rank {rank} ended")
        if (status := self._server.poll()) is not None:
            return ServerFault(Verdict.CRASH, f"SGLang exited with status {status}")
        return None

    def _processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return psutil.Process().children(recursive=True)
        return []

    def _kill(self) -> None:
        processes = [*self._processes(), *self._ranks.values()]
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._server.wait()


def flags(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        flag = f"--{key.replace('_', '-')}"
        if value is True:
            yield flag
        elif isinstance(value, list) and not any(isinstance(each, dict) for each in value):
            yield from (flag, *map(str, value))
        elif value is not False:
            yield f"{flag}={json.dumps(value) if isinstance(value, dict | list) else value}"


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _anonymous(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        memory = process.memory_info()
        return int(memory.rss - memory.shared)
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
