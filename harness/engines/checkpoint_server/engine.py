"""What the coordinator knows of such a server."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

from harness import registry
from harness.artifact import Artifact
from harness.core.parallel import Layout, Parallel
from harness.core.shape import CUDA_CONTEXT, Needs, Obstacle, Shape, bytes_of, undivided
from harness.engine import Engine, EngineOptions, Installation, Sharding, UsualVariant

_CACHED_TOKENS = 4096
SET_BY_THE_HARNESS = {"model_path": "`path`", "model": "`path`", "dtype": "`dtypes`", "device": "--device"}
SET_BY_THE_HARNESS |= dict.fromkeys(("tp", "tp_size", "tensor_parallel_size"), "--ranks")
SET_BY_THE_HARNESS |= dict.fromkeys(("pp", "pp_size", "pipeline_parallel_size"), "`parallel`")
SET_BY_THE_HARNESS |= dict.fromkeys(("host", "port", "api_key"), "a free port of loopback")


class ServerSharding(Sharding):
    def tensor_obstacle(self, shape: Shape, options: EngineOptions, ranks: int) -> Obstacle:
        columns = 0 if shape.model_type == "gpt_oss" else shape.ffn  # gpt-oss's are padded
        return _of_attention(shape, ranks) or undivided({"feed-forward columns": columns}, ranks)

    def expert_obstacle(self, shape: Shape, ranks: int) -> Obstacle:
        """Attention is split as in tensor parallel."""
        return _of_attention(shape, ranks) or super().expert_obstacle(shape, ranks)


def _of_attention(shape: Shape, ranks: int) -> Obstacle:
    """More ranks than key/value heads share them."""
    kv_heads = 0 if ranks % max(shape.kv_heads, 1) == 0 else shape.kv_heads
    return undivided({"heads": shape.heads, "key/value heads": kv_heads}, ranks)


class ServerInstallation(Installation):
    is_an_extra = False

    def __init__(self, package: str, title: str) -> None:
        super().__init__(package)
        self._title = title

    def lacks(self, options: EngineOptions) -> str:
        if importlib.util.find_spec(self.package):
            return ""
        remedy = f"Run: pip install {self.package}, or name its environment's `python` in the variant."
        return f"{self._title} is not installed. {remedy}"


class CheckpointServerEngine(Engine):
    tasks = ("decoder",)
    searches_beams = False
    sharding = ServerSharding()
    usual = UsualVariant(dtypes=("bfloat16",))
    own_flags: Mapping[str, str] = SET_BY_THE_HARNESS  # those that the harness sets, and from what
    rank_process: int  # bytes, before any weights
    other_processes: int  # which tokenize, schedule and serve HTTP

    def open(self, path: Path, options: EngineOptions) -> Artifact:
        return registry.find(registry.REFERENCE).open(path, options)

    def check_options(self, options: EngineOptions) -> None:
        if options.decode or options.tp_plan is not None:
            raise ValueError(f"{self.title} takes no `decode` and no `tp_plan`. Its flags go in `load`")
        for key in options.load:
            if source := self.own_flags.get(key.replace("-", "_")):
                raise ValueError(f"the harness sets {key!r} itself, from {source}. Remove it from `load`")

    def needs(self, shape: Shape, options: EngineOptions, dtype: str, layout: Layout, device: str) -> Needs:
        """It keeps a quantized checkpoint's weights as they are."""
        ranks, whole = layout.ranks, min(bytes_of(dtype) * shape.parameters, 2 * shape.checkpoint_bytes)
        whole = min(whole, shape.checkpoint_bytes) if device == "cuda" and dtype != "float32" else whole
        of_a_stage = shape.held_by_a_stage(ranks) + shape.vocabulary * shape.width  # each may keep the output layer
        weights = whole * of_a_stage // shape.parameters if layout.parallel is Parallel.PIPELINE else whole // ranks
        host = self.rank_process + self.other_processes // ranks
        working = weights + _CACHED_TOKENS * shape.cache_bytes_a_token // ranks + shape.logits_bytes
        if device == "cuda":
            return Needs(host + CUDA_CONTEXT + 4 * shape.largest_tensor, CUDA_CONTEXT + working)
        return Needs(host + working)
