"""What the coordinator knows of SGLang."""

import importlib.util
from pathlib import Path

from harness import registry
from harness.artifact import Artifact
from harness.core.shape import CUDA_CONTEXT, Needs, Obstacle, Shape, bytes_of, undivided
from harness.engine import Engine, EngineOptions, Installation, Sharding, UsualVariant

_RANK_PROCESS, _OTHER_PROCESSES = 800 << 20, 1400 << 20  # before any weights; the others tokenize and serve HTTP
_CACHED_TOKENS = 4096
_SET_BY_THE_HARNESS = {"model_path": "`path`", "model": "`path`", "dtype": "`dtypes`", "device": "--device"}
_SET_BY_THE_HARNESS |= dict.fromkeys(("tp", "tp_size", "tensor_parallel_size"), "--ranks")
_SET_BY_THE_HARNESS |= dict.fromkeys(("host", "port", "api_key"), "a free port of loopback")


class SglangSharding(Sharding):
    def obstacle(self, shape: Shape, options: EngineOptions, ranks: int) -> Obstacle:
        """On a CPU it would pad the heads, and so run what no GPU does. More ranks than key/value heads share them."""
        counts = {"heads": shape.heads, "key/value heads": 0 if ranks % max(shape.kv_heads, 1) == 0 else shape.kv_heads}
        return undivided(counts | {"feed-forward columns": 0 if shape.model_type == "gpt_oss" else shape.ffn}, ranks)

    def advice(self, shape: Shape, options: EngineOptions) -> str:
        return "SGLang refuses the others on GPUs."


class SglangInstallation(Installation):
    is_an_extra = False

    def lacks(self, options: EngineOptions) -> str:
        if importlib.util.find_spec("sglang"):
            return ""
        return "SGLang is not installed. Run: pip install sglang, or name its environment's `python` in the variant."


class SglangEngine(Engine):
    title = "SGLang"
    tasks = ("decoder",)
    launcher = "harness.engines.sglang.launcher:SglangServer"
    searches_beams = False
    sharding = SglangSharding()
    installation = SglangInstallation("sglang")
    usual = UsualVariant(dtypes=("bfloat16",))

    def open(self, path: Path, options: EngineOptions) -> Artifact:
        return registry.find(registry.REFERENCE).open(path, options)

    def check_options(self, options: EngineOptions) -> None:
        if options.decode or options.tp_plan is not None:
            raise ValueError("SGLang takes no `decode` and no `tp_plan`. Its flags go in `load`")
        for key in (key for key in options.load if key.replace("-", "_") in _SET_BY_THE_HARNESS):
            source = _SET_BY_THE_HARNESS[key.replace("-", "_")]
            raise ValueError(f"the harness sets {key!r} itself, from {source}. Remove it from `load`")

    def needs(self, shape: Shape, options: EngineOptions, dtype: str, ranks: int, device: str) -> Needs:
        """It keeps a quantized checkpoint's weights as they are."""
        weights = min(bytes_of(dtype) * shape.parameters, 2 * shape.checkpoint_bytes) // ranks
        weights = min(weights, shape.checkpoint_bytes // ranks) if device == "cuda" and dtype != "float32" else weights
        host = _RANK_PROCESS + _OTHER_PROCESSES // ranks
        working = weights + _CACHED_TOKENS * shape.cache_bytes_a_token // ranks + shape.logits_bytes
        if device == "cuda":
            return Needs(host + CUDA_CONTEXT + 4 * shape.largest_tensor, CUDA_CONTEXT + working)
        return Needs(host + working)
