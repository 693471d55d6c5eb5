"""Folds a reference's batch norms into its convolutions, so that its tensors are those that an exporter stores."""

import itertools
from typing import Any

import torch


def fold_batch_norms(model: Any) -> None:
    """Modifies the model in place, and leaves what it computes. The operations are in the order of torch's exporter."""
    for parent in list(model.modules()):
        for (_, convolution), (name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(convolution, torch.nn.Conv2d) and isinstance(norm, torch.nn.BatchNorm2d):
                scale, bias = norm.weight / (norm.running_var + norm.eps).sqrt(), convolution.bias
                shifted = (-norm.running_mean if bias is None else bias - norm.running_mean) * scale + norm.bias
                weight = convolution.weight.clone() * scale[:, None, None, None]
                convolution.weight, convolution.bias = (torch.nn.Parameter(x, False) for x in (weight, shifted))
                setattr(parent, name, torch.nn.Identity())
