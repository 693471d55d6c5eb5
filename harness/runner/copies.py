"""When a cell loads its model twice. A small model decodes faster as two copies than as one on twice the threads."""

from pathlib import Path

from harness.case.schema import Variant
from harness.cluster.placement import Cluster

# Of the artifact. A smaller one is done at once, and a larger one keeps its threads busy.
SMALLEST, LARGEST = 32 << 20, 512 << 20
_GROWTH = 16  # two copies of int8 weights, each widened to float32 and then repacked


def copies_of(variant: Variant, path: Path, task: str, cluster: Cluster, device: str) -> int:
    decodes_text = task in ("decoder", "encoder-decoder")
    # With more ranks, other cells have the other cores.
    has_the_cores = device == "cpu" and len(cluster.resources) == 1 and len(cluster.resources[0].cpus) > 1
    # A case's own threads and memory limit are meant for one copy.
    as_it_comes = not (variant.load or variant.env or variant.limits.host_memory)
    if not (variant.engine.loads_twice and decodes_text and has_the_cores and as_it_comes):
        return 1
    size = sum(file.stat().st_size for file in variant.engine.files(path) if file.is_file())
    return 2 if SMALLEST <= size <= min(LARGEST, cluster.hosts[0].memory // _GROWTH) else 1
