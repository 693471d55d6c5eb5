"""A layout of ranks, in the words of transformers' `DistributedConfig`."""

from collections.abc import Mapping
from typing import Any

from harness.core.parallel import Layout, Parallel

DISPATCH = "ep_implementation"  # in a variant's `load`: how tokens reach the experts of other ranks


def distributed_config(
    layout: Layout,
    plan: Mapping[str, str] | None,
    options: Mapping[str, Any],
    own_plan: Mapping[str, str],
    experts: int,
) -> dict[str, Any]:
    """Its arguments. `plan` is the variant's, `own_plan` the model's, and `experts` those that it could spread."""
    if layout.parallel is Parallel.PIPELINE:
        return {"pp_size": layout.ranks}
    by_experts = {"ep_size": layout.ranks} | {key: value for key, value in options.items() if key == DISPATCH}
    if layout.parallel is Parallel.EXPERT:
        return {"tp_size": layout.ranks, "tp_plan": {}} | by_experts
    # Where a tensor-parallel plan leaves the experts whole, they are spread over the ranks too.
    is_planned = any("experts" in name for name in [*(plan or {}), *own_plan])
    spreads = experts and experts % layout.ranks == 0 and not is_planned
    return {"tp_size": layout.ranks, "tp_plan": dict(plan or {}) or None} | (by_experts if spreads else {})


def without_dispatch(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `load` that are arguments of `from_pretrained`."""
    return {key: value for key, value in options.items() if key != DISPATCH}
