"""What the coordinator knows of transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from harness.engine import Engine
from harness.wire.shape import Shape, undivided

if TYPE_CHECKING:
    from harness.case.schema import Variant

_QUERY = ("q_proj", "q", "query")
_KEY_VALUE = ("k_proj", "v_proj", "k", "v", "key", "value")
_BY_EXPERT = ("grouped_gemm", "ep_router", "ep_dispatch_experts")
# Options that would be overwritten, and where each value comes from instead.
_SET_BY_THE_HARNESS = {
    "load": {"dtype": "`dtypes`", "torch_dtype": "`dtypes`", "tp_plan": "the variant's `tp_plan`"},
    "decode": {"max_new_tokens": "`[inputs]`", "max_length": "`[inputs]`", "eos_token_id": "the model"},
}


class TransformersEngine(Engine):
    package = "transformers"
    variant_name = "sharded"
    dtypes = ("float32", "bfloat16")
    backend = "harness.engines.transformers.backend:Transformers"
    explainer = "harness.engines.transformers.explainer:TransformersExplainer"
    is_reference = True
    reads_tokenizer = True

    def check_variant(self, variant: Variant) -> None:
        super().check_variant(variant)
        for table, sources in _SET_BY_THE_HARNESS.items():
            for key in sources.keys() & getattr(variant, table).keys():
                raise ValueError(f"the harness sets {key!r} itself, from {sources[key]}. Remove it from `{table}`")

    def obstacle(self, shape: Shape, variant: Variant, ranks: int) -> str:
        if not (plan := shape.tp_plan | (variant.tp_plan or {})):
            return f"transformers has no plan to shard {shape.model_type}; give the variant a `tp_plan`"
        by_output = {name.rpartition(".")[2] for name, style in plan.items() if style == "colwise"}
        counts = {
            "heads": shape.heads if by_output.intersection(_QUERY) else 0,
            "key/value heads": shape.kv_heads if by_output.intersection(_KEY_VALUE) else 0,
            "experts": shape.experts if set(plan.values()).intersection(_BY_EXPERT) else 0,
        }
        return undivided(counts, ranks)

    def sharding_advice(self, shape: Shape, variant: Variant) -> str:
        if not any(name.endswith("q_proj") for name in shape.tp_plan | (variant.tp_plan or {})):
            return ""
        return (
            "The gathering plan needs no head count to divide: "
            "q, k and v `colwise_gather_output`, and o `rowwise_split_input`."
        )

    def first_variant(self, shape: Shape) -> str:
        name = "sharded" if shape.tp_plan else "whole"
        about = "split over --ranks N by its own tensor parallel" if shape.tp_plan else "unconverted"
        lines = [
            f"# {name}: the reference in transformers, {about}.",
            "# It also shows what an upgrade of transformers changes.",
            f"[variants.{name}]",
            f'backend = "{self.name}"',
        ]
        if shape.tp_plan:
            lines.append("tensor_parallel = true")
        return "\n".join([*lines, 'dtypes = ["float32", "bfloat16"]'])
