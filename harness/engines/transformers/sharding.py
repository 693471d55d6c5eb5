"""Loads a transformers model split over ranks, and counts what each rank really holds."""

import contextlib
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import transformers

from harness.core.parallel import Layout, Parallel
from harness.engines.transformers import t5_sharding
from harness.engines.transformers.layouts import DISPATCH, distributed_config, without_dispatch
from harness.engines.transformers.stages import layers_held
from harness.protocol import Load, Unsupported
from harness.reference import architecture
from harness.reference.experts import expert_weights
from harness.reference.model import VERSION, from_pretrained, load_whole
from harness.reference.plans import T5_FAMILY, can_configure, expert_plan, has_stages

_V4_STYLES = {"colwise_gather_output": "colwise_rep", "rowwise_split_input": "rowwise_rep"}


@dataclass(frozen=True)
class Share:
    rank_bytes: int
    whole_bytes: int
    split_layers: list[str]
    layers: list[int]
    layer_count: int
    experts: list[int]
    expert_count: int


def load_sharded(load: Load, config: Any, device: Any) -> Any:
    join_ranks(load, device)
    dtype = getattr(torch, load.dtype)
    if config.model_type in T5_FAMILY and not load.tp_plan:
        # In the checkpoint's own type the weights stay mapped, and only this rank's slices get copied.
        model = from_pretrained(load.path, config, "auto", **load.options)
        return t5_sharding.shard(model, rank=load.rank, ranks=load.ranks, dtype=dtype, device=device)
    options = without_dispatch(load.options)
    return load_whole(load.path, config, dtype, **options, **_plan_options(load, config))


def join_ranks(load: Load, device: Any) -> None:
    """Through a file: transformers' own group listens on every interface, and waits for two hours."""
    os.environ.update(RANK=str(load.rank), WORLD_SIZE=str(load.ranks))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # gloo's threads wake and preempt each other. Without that, a small all-reduce is 3 times faster.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group(
        "nccl" if device.type == "cuda" and not load.shared_gpu else "gloo",
        store=dist.FileStore(load.rendezvous, load.ranks),
        rank=load.rank,
        world_size=load.ranks,
        timeout=timedelta(seconds=2 * load.timeout + 600),
    )
    if device.type == "cuda" and load.shared_gpu:
        gather_through_host("cuda")


def gather_through_host(device: str) -> None:
    """DTensor's gather over gloo reads a GPU's address as the host's, and segfaults (pytorch issue 152645)."""

    def gather(part: Any, ranks: int, group: Any) -> Any:
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
        mine = part.contiguous().cpu()
        parts = [torch.empty_like(mine) for _ in range(ranks)]
        dist.all_gather(parts, mine, group=group)
        return torch.cat(parts).to(part.device)

    torch.library.register_kernel("_c10d_functional::all_gather_into_tensor", device, gather)


def share_of(model: Any, config: Any, rank: int) -> Share:
    skeleton = architecture.skeleton(config)
    whole = {name: p.numel() for name, p in skeleton.named_parameters(remove_duplicate=False)}
    rank_bytes = whole_bytes = size = 0
    split: dict[str, None] = {}
    for name, parameter in model.named_parameters():
        held, size = _local(parameter).numel(), parameter.element_size()
        rank_bytes += held * size
        whole_bytes += whole.get(name, held) * size
        if held < whole.get(name, held):
            split[name.removesuffix(".weight").removesuffix(".bias")] = None
    layers, layer_count = [], 0
    if has_stages(skeleton):
        layers, layer_count = layers_held(model), len(skeleton.base_model.layers)
    if len(layers) < layer_count:
        whole_bytes = size * sum(parameter.numel() for parameter in skeleton.parameters())
    count = architecture.expert_count(config)
    own = max((len(_local(stack)) for stack in expert_weights(model).values()), default=count)
    experts = range(rank * own, (rank + 1) * own) if own < count else range(count)
    return Share(rank_bytes, whole_bytes, list(split), layers, layer_count, list(experts), count)


def spreads_experts(model: Any) -> bool:
    return any(len(_local(stack)) < len(stack) for stack in expert_weights(model).values())


def _local(parameter: Any) -> Any:
    return parameter.to_local() if hasattr(parameter, "to_local") else parameter


def _plan_options(load: Load, config: Any) -> dict[str, Any]:
    skeleton, layout = architecture.skeleton(config), Layout(load.ranks, Parallel(load.parallel or Parallel.TENSOR))
    experts = architecture.expert_count(config) if expert_plan(skeleton) else 0
    sizes = distributed_config(layout, load.tp_plan, load.options, getattr(skeleton, "_tp_plan", None) or {}, experts)
    if all(map(can_configure, sizes)):
        return {"distributed_config": transformers.distributed.DistributedConfig(**sizes)}
    if DISPATCH in sizes or layout.parallel is not Parallel.TENSOR:
        lacking = next(name for name in reversed(sizes) if not can_configure(name))
        raise Unsupported(f"transformers {transformers.__version__} has no `{lacking}` in its DistributedConfig")
    if VERSION < (4, 52) and load.device == "cpu":
        raise Unsupported(f"transformers {transformers.__version__} cannot shard on a CPU")
    if plan := load.tp_plan:
        styles = _V4_STYLES if VERSION < (5, 0) else {}
        # The older form has rules for the base model only, and no need to be told of local parameters.
        config.base_model_tp_plan = {
            name.partition(".")[2]: styles.get(style, style) for name, style in plan.items() if style != "local_params"
        }
    return {"tp_plan": "auto", "config": config}
