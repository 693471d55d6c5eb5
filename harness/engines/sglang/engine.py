"""What the coordinator knows of SGLang."""

from harness.core.shape import Shape
from harness.engine import EngineOptions
from harness.engines.checkpoint_server.engine import (
    SET_BY_THE_HARNESS,
    CheckpointServerEngine,
    ServerInstallation,
    ServerSharding,
)


class SglangSharding(ServerSharding):
    def advice(self, shape: Shape, options: EngineOptions) -> str:
        """On a CPU it would pad the heads, and so run what no GPU does."""
        return "SGLang refuses the others on GPUs."


class SglangEngine(CheckpointServerEngine):
    title = "SGLang"
    launcher = "harness.engines.sglang.launcher:SglangServer"
    sharding = SglangSharding()
    installation = ServerInstallation("sglang", title)
    own_flags = SET_BY_THE_HARNESS | dict.fromkeys(("ep", "ep_size", "expert_parallel_size"), "`parallel`")
    rank_process, other_processes = 800 << 20, 1400 << 20
