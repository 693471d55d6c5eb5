"""Starts SGLang."""

import os
import re
import sys
from typing import Any

import psutil

from harness.core.parallel import Parallel
from harness.engines.checkpoint_server.launcher import RANK_MODULE, CheckpointServer
from harness.instances.server.process import HOST

# These need none of SGLang's compiled kernels, which exist for few CPUs. A variant's `load` table overrules them.
_ON_A_CPU = {"attention_backend": "torch_native", "sampling_backend": "pytorch", "grammar_backend": "none"}
_ON_A_CPU_TOO = {"disable_overlap_schedule": True}
_LEAST_CACHE = 4096  # tokens; by default it would take all of a CPU host's memory
_RANK_TITLE = re.compile(r"sglang::scheduler(?:.*_[TP]P(\d+))?")


class SglangServer(CheckpointServer):
    title = "SGLang"

    def program(self) -> list[str]:
        return [sys.executable, "-m", "sglang.launch_server"]

    def all_options(self) -> dict[str, Any]:
        load, (tensor, stages) = self.launch.load, self.sizes()
        hook = {"target_modules": ["*"], "hook_factory": f"{RANK_MODULE}:report", "config": {}}
        options: dict[str, Any] = {"skip_server_warmup": True, "watchdog_timeout": 2 * load.timeout + 60}
        if load.device == "cpu":
            options |= _ON_A_CPU | _ON_A_CPU_TOO | {"max_total_tokens": max(_LEAST_CACHE, 2 * self.launch.longest)}
        options |= self.options
        options["forward_hooks"] = [hook, *options.get("forward_hooks", [])]
        options |= {"tp_size": tensor, "pp_size": stages, "ep_size": tensor if load.parallel == Parallel.EXPERT else 1}
        ours = {"model_path": load.path, "dtype": load.dtype, "device": load.device}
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
        return defaults | super().variables()

    def rank_of(self, process: psutil.Process) -> int | None:
        return int(found[1] or 0) if (found := _RANK_TITLE.match(" ".join(process.cmdline()))) else None

    def is_noise(self, line: str) -> bool:
        """A line that names an error, and is no cause of a failure."""
        return "Ignore import error" in line or "Connection refused" in line

    def puppet_options(self) -> dict[str, Any]:
        """It has to fit beside the first server."""
        return super().puppet_options() | {"max_total_tokens": _LEAST_CACHE}
