"""Made-up hosts, for planning and placing."""

from harness.cluster.host import Gpu, RankResources
from harness.cluster.placement import Cluster

GIB = 1 << 30


def cluster(*hosts, memory=512 * GIB):
    """Each host as (ranks, GPUs)."""
    return Cluster(
        [
            RankResources(
                f"host{number}", [0, 1], memory, [Gpu(f"GPU-{index}", "card", 80 * GIB) for index in range(gpus)]
            )
            for number, (ranks, gpus) in enumerate(hosts)
            for _ in range(ranks)
        ]
    )


def one_card_a_task():
    """As under `srun --gpus-per-task=1`: each rank calls its own card GPU 0."""
    return Cluster([RankResources("host", [0, 1], 512 * GIB, [Gpu("0", "card", 80 * GIB, f"GPU-{x}")]) for x in "ab"])
