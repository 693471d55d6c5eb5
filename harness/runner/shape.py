"""A model's sizes, and the degrees that each backend can shard it to."""

import math
from dataclasses import dataclass

from harness.case.schema import Variant

GATHERING_PLAN = "q, k and v `colwise_gather_output`, and o `rowwise_split_input`"

_QUERY = ("q_proj", "q", "query")
_KEY_VALUE = ("k_proj", "v_proj", "k", "v", "key", "value")
_KEEPS_WHOLE = ("replicate", "local_params", "sequence_parallel", "replicated_with_grad_allreduce", "all_reduce")
_BY_EXPERT = ("grouped_gemm", "ep_router", "ep_dispatch_experts")


@dataclass(frozen=True, kw_only=True)
class Shape:
    model_type: str
    task: str
    heads: int
    kv_heads: int
    experts: int
    width: int
    ffn: int
    vocabulary: int
    checkpoint_dtype: str
    checkpoint_bytes: int
    tensors: dict[str, int]  # elements by name, with * for a layer's number
    largest_tensor: int
    tp_plan: dict[str, str]  # transformers' own, or ours for T5
    ep_plan: dict[str, str]  # for experts that `tp_plan` leaves whole

    @property
    def parameters(self) -> int:
        return sum(self.tensors.values())

    def plan_of(self, variant: Variant) -> dict[str, str]:
        return self.tp_plan | (variant.tp_plan or {})

    def held(self, variant: Variant, ranks: int) -> int:
        """The parameters on one rank."""
        plan = {name: style for name, style in self.plan_of(variant).items() if style not in _KEEPS_WHOLE}
        if self.experts % ranks == 0:
            plan |= self.ep_plan

        def is_split(name: str) -> bool:
            if variant.backend == "ctranslate2":
                return ".*." in name
            return name in plan or name.rpartition(".")[0] in plan

        return sum(math.ceil(count / ranks) if is_split(name) else count for name, count in self.tensors.items())


def obstacle(shape: Shape, variant: Variant, ranks: int) -> str:
    """Why this degree can never work. Nothing where it can, or where we cannot judge the plan."""
    if ranks == 1:
        return ""
    if variant.backend == "ctranslate2":
        # It divides the key/value heads unchecked.
        counts = {
            "heads": shape.heads,
            "key/value heads": shape.kv_heads,
            "hidden units": shape.width,
            "feed-forward units": shape.ffn,
        }
    elif variant.backend == "transformers":
        if not (plan := shape.plan_of(variant)):
            return f"transformers has no plan to shard {shape.model_type}; give the variant a `tp_plan`"
        by_output = {name.rpartition(".")[2] for name, style in plan.items() if style == "colwise"}
        counts = {
            "heads": shape.heads if by_output.intersection(_QUERY) else 0,
            "key/value heads": shape.kv_heads if by_output.intersection(_KEY_VALUE) else 0,
            "experts": shape.experts if set(plan.values()).intersection(_BY_EXPERT) else 0,
        }
    else:
        return ""
    for name, count in counts.items():
        if count % ranks:
            subject = f"1 {name[:-1]} does" if count == 1 else f"{count} {name} do"
            return f"{subject} not divide over {ranks} ranks"
    return ""


def way_round(shape: Shape, variant: Variant, ranks: int) -> str:
    working = [degree for degree in range(1, max(shape.heads, ranks) + 1) if not obstacle(shape, variant, degree)]
    nearest = [degree for degree in working if degree < ranks] + [degree for degree in working if degree > ranks][:1]
    advice = f"Degrees that work: {', '.join(map(str, nearest))}."
    if variant.backend == "transformers" and any(name.endswith("q_proj") for name in shape.plan_of(variant)):
        advice += f" The gathering plan needs no head count to divide: {GATHERING_PLAN}."
    return advice
