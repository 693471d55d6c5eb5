"""Starts SGLang from this worker's environment, and has each of its ranks report its weights."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from harness.engines.sglang.puppet import write_puppet
from harness.instances.server.process import HOST, ServerProcess, as_text
from harness.protocol import Unsupported
from harness.support.files import read_json

# These need none of SGLang's compiled kernels, which exist for few CPUs. A variant's `load` table overrules them.
_ON_A_CPU = {"attention_backend": "torch_native", "sampling_backend": "pytorch", "grammar_backend": "none"}
_ON_A_CPU_TOO = {"disable_overlap_schedule": True}
_LEAST_CACHE = 4096  # tokens; by default it would take all of a CPU host's memory
_RANK_TITLE = re.compile(r"sglang::scheduler(?:.*_TP(\d+))?")
_IMPORT_SECONDS = 180


class SglangServer(ServerProcess):
    title = "SGLang"
    usage_error = re.compile(r"error: (unrecognized arguments.*|argument .*)")
    error = re.compile(r"^(?:\w+\.)*\w*(?:Error|Exception)\b.*", re.M)

    def command(self) -> list[str]:
        if self.launch.load.dtype.startswith("int8"):
            raise Unsupported(
                "SGLang's dtypes are float32, float16 and bfloat16. A quantized checkpoint goes in `path`"
            )
        if self.launch.load.shared_gpu:
            raise Unsupported("SGLang needs a GPU for each rank")
        (self.folder / "hook").mkdir()
        shutil.copy(Path(__file__).with_name("rank.py"), self.folder / "hook" / "harness_rank.py")
        return [sys.executable, "-m", "sglang.launch_server", *flags(self._options())]

    def rank_of(self, process: psutil.Process) -> int | None:
        return int(found[1] or 0) if (found := _RANK_TITLE.match(" ".join(process.cmdline()))) else None

    def held_by(self, rank: int) -> dict[str, Any]:
        held = read_json(file) if (file := self.folder / f"rank-{rank}.json").exists() else {}
        return {key: value for key, value in held.items() if key != "pid"}

    def patience(self) -> float:
        return max(super().patience(), 0 if any(self.folder.glob("rank-*.json")) else _IMPORT_SECONDS)

    def is_noise(self, line: str) -> bool:
        return "Ignore import error" in line

    def write_puppet(self, folder: Path) -> Path:
        write_puppet(Path(self.launch.load.path), folder / "puppet")
        return folder / "puppet"

    def puppet_options(self) -> dict[str, Any]:
        """It has to fit beside the first server."""
        return super().puppet_options() | {"max_total_tokens": _LEAST_CACHE}

    def _options(self) -> dict[str, Any]:
        load = self.launch.load
        hook = {"target_modules": ["*"], "hook_factory": "harness_rank:report", "config": {"folder": str(self.folder)}}
        options: dict[str, Any] = {"skip_server_warmup": True, "watchdog_timeout": 2 * load.timeout + 60}
        if load.device == "cpu":
            options |= _ON_A_CPU | _ON_A_CPU_TOO | {"max_total_tokens": max(_LEAST_CACHE, 2 * self.launch.longest)}
        options |= self.options
        options["forward_hooks"] = [hook, *options.get("forward_hooks", [])]
        ours = {"model_path": load.path, "dtype": load.dtype, "tp_size": load.ranks, "device": load.device}
        return options | ours | {"host": HOST, "port": self.port}

    def variables(self) -> dict[str, str]:
        ranks, cpus, defaults = self.launch.load.ranks, sorted(os.sched_getaffinity(0)), {}
        if self.launch.load.device == "cpu":
            # By itself it wants a NUMA node for each rank.
            cores = "|".join(",".join(map(str, cpus[x::ranks] or [cpus[x % len(cpus)]])) for x in range(ranks))
            defaults = {
                "SGLANG_USE_CPU_ENGINE": "1",
                "TORCH_COMPILE_DISABLE": "1",
                "SGLANG_CPU_OMP_THREADS_BIND": cores,
            }
        path = os.pathsep.join(filter(None, [str(self.folder / "hook"), os.environ.get("PYTHONPATH")]))
        variables = defaults | super().variables() | {"PYTHONPATH": path}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # it would compile itself at every start
        return variables


def flags(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        flag = f"--{key.replace('_', '-')}"
        if value is True:
            yield flag
        elif isinstance(value, list) and not any(isinstance(each, dict) for each in value):
            yield from (flag, *map(str, value))
        elif value is not False:
            yield f"{flag}={as_text(value)}"
