"""Tensor parallel for the T5 family, for which transformers has no plan."""

from typing import Any

import torch
import torch.distributed as dist

from harness.reference.plans import T5_BY_INPUT, T5_BY_OUTPUT

_BY_HEAD = "relative_attention_bias"  # it is [bucket, head]


def shard(model: Any, *, rank: int, ranks: int, dtype: Any, device: Any) -> Any:
    done = set()
    for name, module in model.named_modules():
        leaf = name.rpartition(".")[2]
        if hasattr(module, "n_heads"):
            if module.n_heads % ranks:
                raise ValueError(f"{module.n_heads} heads do not divide over {ranks} ranks")
            module.n_heads //= ranks
            module.inner_dim //= ranks
        if leaf in T5_BY_INPUT:
            module.register_forward_hook(sum_over_ranks)
        for parameter in module.parameters(recurse=False):
            if id(parameter) in done:
                continue
            done.add(id(parameter))
            weight = parameter.data
            if leaf in (*T5_BY_OUTPUT, *T5_BY_INPUT, _BY_HEAD):
                weight = weight.tensor_split(ranks, dim=0 if leaf in T5_BY_OUTPUT else 1)[rank]
            # As from_pretrained does: T5's `wo` overflows float16.
            kept = torch.float32 if leaf == "wo" and dtype == torch.float16 else dtype
            parameter.data = weight.to(device=device, dtype=kept).contiguous()
    return model


def sum_over_ranks(_module: Any, _inputs: Any, output: Any) -> Any:
    dist.all_reduce(output)
    return output
