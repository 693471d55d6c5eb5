"""What the coordinator knows of transformers."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.artifact import small_files_beside
from harness.core.parallel import Layout
from harness.core.shape import Needs, Obstacle, Shape, undivided
from harness.engine import Engine, EngineOptions, Installation, Sharding, UsualVariant
from harness.engines.transformers.artifact import STREAM, Checkpoint
from harness.reference.checkpoint_files import WEIGHTS, weight_files
from harness.support.dtypes import QUANTIZED
from harness.weights.schemes import RECIPE

_ALSO_SHOWS = "# It also shows what an upgrade of transformers changes."
_QUERY = ("q_proj", "q", "query")
_KEY_VALUE = ("k_proj", "v_proj", "k", "v", "key", "value")
_BY_EXPERT = ("grouped_gemm", "ep_router", "ep_dispatch_experts")
# Options that would be overwritten, and where each value comes from instead.
_SET_BY_THE_HARNESS = {
    "load": {
        "dtype": "`dtypes`",
        "torch_dtype": "`dtypes`",
        "tp_plan": "the variant's `tp_plan`",
        "distributed_config": "`parallel`",
    },
    "decode": {"max_new_tokens": "`[inputs]`", "max_length": "`[inputs]`", "eos_token_id": "the model"},
}


class PlannedSharding(Sharding):
    def tensor_obstacle(self, shape: Shape, options: EngineOptions, ranks: int) -> Obstacle:
        if not (plan := shape.tp_plan | (options.tp_plan or {})):
            return f"transformers has no plan to shard {shape.model_type}; give the variant a `tp_plan`"
        by_output = {name.rpartition(".")[2] for name, style in plan.items() if style == "colwise"}
        splits_only_experts = shape.ep_plan and not any(".*." in name for name in plan)
        counts = {
            "heads": shape.heads if by_output.intersection(_QUERY) else 0,
            "key/value heads": shape.kv_heads if by_output.intersection(_KEY_VALUE) else 0,
            "experts": shape.experts if set(plan.values()).intersection(_BY_EXPERT) or splits_only_experts else 0,
        }
        return undivided(counts, ranks)

    def expert_obstacle(self, shape: Shape, ranks: int) -> Obstacle:
        if not shape.ep_plan:
            return f"transformers has no plan to split {shape.model_type} by its experts"
        return super().expert_obstacle(shape, ranks)

    def pipeline_obstacle(self, shape: Shape, ranks: int) -> Obstacle:
        if not shape.has_stages:
            return f"transformers cannot split {shape.model_type} by its layers"
        return super().pipeline_obstacle(shape, ranks)

    def advice(self, shape: Shape, options: EngineOptions) -> str:
        if not any(name.endswith("q_proj") for name in shape.tp_plan | (options.tp_plan or {})):
            return ""
        return (
            "The gathering plan needs no head count to divide: "
            "q, k and v `colwise_gather_output`, and o `rowwise_split_input`."
        )


class TransformersEngine(Engine):
    backend = "harness.engines.transformers.backend:Transformers"
    explainer = "harness.engines.transformers.explainer:TransformersExplainer"
    fixer = "harness.engines.transformers.fixer:CheckpointFixer"
    runs_files_as_stored = True
    sharding = PlannedSharding()
    installation = Installation("transformers", imports=("tokenizers", "torch"))
    usual = UsualVariant("sharded", ("float32", "bfloat16"))

    def recognises(self, path: Path) -> bool:
        return (path / "config.json").is_file() and bool(weight_files(path))

    def models_among(self, files: Sequence[str]) -> dict[str, list[str]]:
        """A repository may have its weights in both formats, and transformers takes the first.

        The shards are those that the index lists.
        """
        for first in (x for name in WEIGHTS for x in (name, f"{name}.index.json") if x in files):
            beside = [x for x in small_files_beside(first, files) if not x.endswith(".index.json")]
            of_modules = [x for x in files if re.fullmatch(r"\d+_\w+/.*\.(json|safetensors)", x)]  # an embedder's
            return {first: list(dict.fromkeys([first, *beside, *of_modules, *{RECIPE}.intersection(files)]))}
        return {}

    def path_of(self, file: Path) -> Path:
        return file.parent

    def needs(self, shape: Shape, options: EngineOptions, dtype: str, layout: Layout, device: str) -> Needs:
        if options.load.get(STREAM) and layout.ranks == 1 and device == "cpu":
            return Needs(shape.streaming_bytes + 24 * shape.largest_linear * bool(options.path))
        return super().needs(shape, options, "float32" if dtype == QUANTIZED else dtype, layout, device)

    def low_memory_options(self, options: EngineOptions) -> dict[str, Any]:
        """Only for a checkpoint that is being checked: on the reference's own files, loading is what is tested."""
        return {STREAM: True} if options.path and STREAM not in options.load else {}

    def open(self, path: Path, options: EngineOptions) -> Checkpoint:
        return Checkpoint(path)

    def check_options(self, options: EngineOptions) -> None:
        for table, sources in _SET_BY_THE_HARNESS.items():
            for key in sources.keys() & getattr(options, table).keys():
                raise ValueError(f"the harness sets {key!r} itself, from {sources[key]}. Remove it from `{table}`")

    def first_variant(self, shape: Shape) -> str:
        name = "sharded" if shape.tp_plan else "whole"
        about = "split over --ranks N by its own tensor parallel" if shape.tp_plan else "unconverted"
        comments = [f"# {name}: the reference in transformers, {about}.", _ALSO_SHOWS]
        lines = [*comments, f"[variants.{name}]", f'backend = "{self.name}"']
        if shape.tp_plan:
            lines.append("tensor_parallel = true")
        return "\n".join([*lines, 'dtypes = ["float32", "bfloat16"]'])
