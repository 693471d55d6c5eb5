"""What the coordinator knows of transformers."""

from pathlib import Path

from harness.engine import Engine, EngineOptions, Installation, Sharding, UsualVariant
from harness.engines.transformers.artifact import Checkpoint
from harness.wire.shape import Shape, undivided

_ALSO_SHOWS = "# It also shows what an upgrade of transformers changes."
_QUERY = ("q_proj", "q", "query")
_KEY_VALUE = ("k_proj", "v_proj", "k", "v", "key", "value")
_BY_EXPERT = ("grouped_gemm", "ep_router", "ep_dispatch_experts")
# Options that would be overwritten, and where each value comes from instead.
_SET_BY_THE_HARNESS = {
    "load": {"dtype": "`dtypes`", "torch_dtype": "`dtypes`", "tp_plan": "the variant's `tp_plan`"},
    "decode": {"max_new_tokens": "`[inputs]`", "max_length": "`[inputs]`", "eos_token_id": "the model"},
}


class PlannedSharding(Sharding):
    def obstacle(self, shape: Shape, options: EngineOptions, ranks: int) -> str:
        if not (plan := shape.tp_plan | (options.tp_plan or {})):
            return f"transformers has no plan to shard {shape.model_type}; give the variant a `tp_plan`"
        by_output = {name.rpartition(".")[2] for name, style in plan.items() if style == "colwise"}
        counts = {
            "heads": shape.heads if by_output.intersection(_QUERY) else 0,
            "key/value heads": shape.kv_heads if by_output.intersection(_KEY_VALUE) else 0,
            "experts": shape.experts if set(plan.values()).intersection(_BY_EXPERT) else 0,
        }
        return undivided(counts, ranks)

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
    sharding = PlannedSharding()
    installation = Installation("transformers", imports=("tokenizers", "torch"))
    usual = UsualVariant("sharded", ("float32", "bfloat16"))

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
