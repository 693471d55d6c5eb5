"""What the coordinator knows of vLLM."""

from harness.engines.checkpoint_server.engine import SET_BY_THE_HARNESS, CheckpointServerEngine, ServerInstallation


class VllmEngine(CheckpointServerEngine):
    title = "vLLM"
    launcher = "harness.engines.vllm.launcher:VllmServer"
    installation = ServerInstallation("vllm", title)
    own_flags = SET_BY_THE_HARNESS | dict.fromkeys(("ep", "enable_expert_parallel"), "`parallel`")
    rank_process, other_processes = 2000 << 20, 2000 << 20  # on a CPU, each rank has 1 GiB for its KV cache
