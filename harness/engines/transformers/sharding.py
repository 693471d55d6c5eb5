"""Loads a transformers model in tensor parallel, and counts what each rank really holds."""

import contextlib
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import transformers

from harness.engines.transformers import t5_sharding
from harness.protocol import Load, Unsupported
from harness.reference import architecture
from harness.reference.model import VERSION, from_pretrained, load_whole
from harness.reference.plans import T5_FAMILY, can_configure, expert_plan

_V4_STYLES = {"colwise_gather_output": "colwise_rep", "rowwise_split_input": "rowwise_rep"}


@dataclass(frozen=True)
class Share:
    rank_bytes: int
    whole_bytes: int
    split_layers: list[str]


def load_sharded(load: Load, config: Any, device: Any) -> Any:
    join_ranks(load, device)
    dtype = getattr(torch, load.dtype)
    if config.model_type in T5_FAMILY and not load.tp_plan:
        # In the checkpoint's own type the weights stay mapped, and only this rank's slices get copied.
        model = from_pretrained(load.path, config, "auto", **load.options)
        return t5_sharding.shard(model, rank=load.rank, ranks=load.ranks, dtype=dtype, device=device)
    return load_whole(load.path, config, dtype, **load.options, **_plan_options(load, config))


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


def share_of(model: Any, config: Any) -> Share:
    whole = {name: p.numel() for name, p in architecture.skeleton(config).named_parameters(remove_duplicate=False)}
    rank_bytes = whole_bytes = 0
    split: dict[str, None] = {}
    for name, parameter in model.named_parameters():
        held = (parameter.to_local() if hasattr(parameter, "to_local") else parameter).numel()
        rank_bytes += held * parameter.element_size()
        whole_bytes += whole.get(name, held) * parameter.element_size()
        if held < whole.get(name, held):
            split[name.removesuffix(".weight").removesuffix(".bias")] = None
    return Share(rank_bytes, whole_bytes, list(split))


def _plan_options(load: Load, config: Any) -> dict[str, Any]:
    plan = dict(load.tp_plan or {})
    if can_configure("tp_plan"):
        distributed = transformers.distributed.DistributedConfig
        sizes = {"tp_size": load.ranks}
        experts = architecture.expert_count(config)
        ours = any("experts" in name for name in plan)
        if experts and experts % load.ranks == 0 and not ours and expert_plan(architecture.skeleton(config)):
            sizes["ep_size"] = load.ranks
        return {"distributed_config": distributed(**sizes, tp_plan=plan or None)}
    if VERSION < (4, 52) and load.device == "cpu":
        raise Unsupported(f"transformers {transformers.__version__} cannot shard on a CPU")
    if plan:
        styles = _V4_STYLES if VERSION < (5, 0) else {}
        # The older form has rules for the base model only, and no need to be told of local parameters.
        config.base_model_tp_plan = {
            name.partition(".")[2]: styles.get(style, style) for name, style in plan.items() if style != "local_params"
        }
    return {"tp_plan": "auto", "config": config}
