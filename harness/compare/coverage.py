"""What a cell must have been asked before its pass is whole."""

from harness.protocol import Loaded

_EVERY_TASK = ("batched", "random", "single", "long", "repeated")
_BY_TASK = {
    "decoder": ("greedy", "stopping"),
    "encoder-decoder": ("greedy", "stopping"),
    "encoder": (),
    "speech": ("greedy", "timestamps", "language"),
}


def required_probes(task: str, loaded: Loaded) -> set[str]:
    """Beams, threads, a pooler and a vocabulary are optional. A code path that the backend names is not."""
    paths = {name for mode in loaded.modes[1:] for name in (mode, f"long-{mode}")}
    return {*_EVERY_TASK, *_BY_TASK[task], *paths, "production", "unoptimized", "sharded", "ranks", "quality"}
