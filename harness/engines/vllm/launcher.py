"""Starts vLLM."""

import re
import sys
from typing import Any

import psutil

from harness.core.parallel import Parallel
from harness.engines.checkpoint_server import rank
from harness.engines.checkpoint_server.launcher import RANK_MODULE, CheckpointServer
from harness.instances.server.process import HOST

# These need none of vLLM's compiled operators, and little memory. A variant's `load` and `env` overrule them.
_ON_A_CPU = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}, "max_model_len": "auto"}
_ON_A_CPU |= {"max_num_seqs": 16, "max_num_batched_tokens": 512}
_CPU_VARIABLES = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_CPU_VARIABLES |= {"TORCHDYNAMO_DISABLE": "1"}
_WORKERS = {"cpu": "vllm.v1.worker.cpu_worker.CPUWorker", "cuda": "vllm.v1.worker.gpu_worker.Worker"}
_PUPPETS_SHARE = 0.03  # of a GPU's memory. By default the first server leaves 0.08.


class VllmServer(CheckpointServer):
    title = "vLLM"
    # Each line of its log starts with the name of a process, and perhaps with a level and a place.
    error = re.compile(r"(?:^|(?<=[\])] ))(?:\w+\.)*\w*(?:Error|Exception)(?::.*)?$", re.M)

    def program(self) -> list[str]:
        return [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", self.launch.load.path]

    def all_options(self) -> dict[str, Any]:
        load, (tensor, stages) = self.launch.load, self.sizes()
        options = (_ON_A_CPU if load.device == "cpu" else {}) | self.options
        for key in [key for key, value in self.options.items() if value is False]:  # its default may be on
            options[f"no_{key}"] = True
        options |= {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
        options["enable_expert_parallel"] = load.parallel == Parallel.EXPERT
        return options | {"dtype": load.dtype, "worker_cls": f"{RANK_MODULE}.Worker", "host": HOST, "port": self.port}

    def variables(self) -> dict[str, str]:
        load = self.launch.load
        defaults = {"VLLM_HOST_IP": HOST, "VLLM_NO_USAGE_STATS": "1"}
        defaults["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"] = str(int(2 * load.timeout + 60))  # or a hang reads as a crash
        if load.device == "cpu":
            defaults |= _CPU_VARIABLES | {"OMP_NUM_THREADS": str(load.threads)}
        variables = (
            defaults | super().variables() | {rank.WORKER: self.options.get("worker_cls", _WORKERS[load.device])}
        )
        variables.pop("VLLM_API_KEY", None)
        return variables

    def rank_of(self, process: psutil.Process) -> int | None:
        return next((x for x in range(self.launch.load.ranks) if self.report_of(x).get("pid") == process.pid), None)

    def puppet_options(self) -> dict[str, Any]:
        """It has to fit beside the first server."""
        beside = {"gpu_memory_utilization": _PUPPETS_SHARE} if self.launch.load.device == "cuda" else {}
        return super().puppet_options() | beside | {"enforce_eager": True}
