"""Backends with a fault in a mixture's routing, or in a recurrent state. `load.fault` names it."""

from dataclasses import replace

import torch

from harness.engines.transformers.backend import Transformers


class Mixture(Transformers):
    def __init__(self, load):
        super().__init__(replace(load, options={}))
        for module in self.model.modules():
            if hasattr(module, "experts") and hasattr(module, "gate"):
                FAULTS[load.options.get("fault", "none")](module, load.rank)


class WithHiddenRoutes(Mixture):
    """As an engine whose routers cannot be watched."""

    def __init__(self, load):
        super().__init__(load)
        self.capabilities = ()

    def __getattr__(self, name):
        if name == "route_by":
            raise AttributeError(name)
        return super().__getattr__(name)


def turn_ties(block, rank):
    block.gate.weight[1] *= 1 - 2.0**-21


def steer_one_rank(block, rank):
    block.gate.e_score_correction_bias[0] += 0.05 * rank


FAULTS = {
    "none": lambda block, rank: None,
    "turns ties": turn_ties,
    "an expert too few": lambda block, rank: setattr(block.gate, "top_k", block.gate.top_k - 1),
    "no normalisation": lambda block, rank: setattr(block.gate, "norm_topk_prob", False),
    "scale": lambda block, rank: setattr(block.gate, "routed_scaling_factor", 1.002 * block.gate.routed_scaling_factor),
    "no shared expert": lambda block, rank: block.shared_experts.down_proj.weight.zero_(),
    "no bias": lambda block, rank: block.gate.e_score_correction_bias.zero_(),
    "one rank": steer_one_rank,
}


class ForgetsBetweenChunks(Transformers):
    """A step of one token goes on from the state, and a longer one starts from none."""

    def __init__(self, load):
        super().__init__(load)
        self.model.register_forward_pre_hook(self._forget, with_kwargs=True)

    def _forget(self, model, args, inputs):
        return args, inputs | ({"cache": None} if inputs["input_ids"].shape[1] > 1 and inputs.get("cache") else {})


class KeepsItsState(Transformers):
    """From its second request on, the first token is mixed with what the last request left."""

    def __init__(self, load):
        super().__init__(load)
        self._left = None
        self.model.get_input_embeddings().register_forward_hook(self._leak)

    def _leak(self, module, args, output):
        if output.shape[1] > 100:
            self._left = output[0, -1].clone()
        elif self._left is not None:
            return torch.cat([output[:, :1] + 0.01 * self._left, output[:, 1:]], dim=1)
        return output
