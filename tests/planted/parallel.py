"""transformers' expert and pipeline parallel, with the fault that `load.fault` names. One rank is always sound."""

from dataclasses import replace

import torch
from transformers.distributed import expert_parallel
from transformers.distributed.pipeline_parallel import PipelineIdentityLayer

from harness.engines.transformers.backend import Transformers


class CorrectedStages(Transformers):
    """Sound. It takes away the two faults of transformers' own pipeline, which docs/ranks.md describes."""

    def __init__(self, load):
        super().__init__(load)
        if load.parallel == "pipeline":
            body = self.model.base_model
            if load.rank and hasattr(body, "embedding_multiplier"):
                body.embedding_multiplier = 1
            for number, layer in enumerate(body.layers):
                if isinstance(layer, PipelineIdentityLayer):
                    layer.register_forward_pre_hook(counting_tokens(number), with_kwargs=True)


def counting_tokens(number):
    """The masks are sized by the cache of the first layer of each type, which only one stage fills."""

    def count(_, args, kwargs):
        if (cache := kwargs.get("cache")) is not None:
            nothing = args[0].new_zeros(len(args[0]), 1, args[0].shape[1], 1)
            cache.update(nothing, nothing, number)

    return count


class Faulty(CorrectedStages):
    def __init__(self, load):
        options = dict(load.options)
        fault = FAULTS[options.pop("fault")]
        super().__init__(replace(load, options=options))
        if load.ranks > 1:
            fault(self.model, load.rank)


class WrongOnEveryRank(Faulty):
    def __init__(self, load):
        super().__init__(load)
        self.model.model.layers[0].input_layernorm.variance_epsilon = 0.01


def swap_experts(model, rank):
    for weights in model.model.layers[1].mlp.experts.parameters() if rank == 1 else ():
        weights.to_local()[[-2, -1]] = weights.to_local()[[-1, -2]]


def after_dispatch(change):
    dispatch = expert_parallel.AllToAllEP._dispatch_tokens
    expert_parallel.AllToAllEP._dispatch_tokens = lambda *call: change(*dispatch(*call))


def drop_a_token(beyond):
    def change(tokens, experts, weights, state):
        weights[beyond : beyond + 1] = 0
        return tokens, experts, weights, state

    return lambda model, rank: rank == 1 and after_dispatch(change)


def drop_tokens_beside_an_idle_rank(model, rank):
    def change(tokens, experts, weights, state):
        is_alone = len(tokens) > 100 and len(tokens) == state.num_tokens * state.top_k_weights.shape[1]
        weights[100:] *= not is_alone
        return tokens, experts, weights, state

    after_dispatch(change)


def raise_in_the_all_to_all(model, rank):
    def refuse(*_, **__):
        raise RuntimeError("the dispatch buffer is too small")

    if rank == 1:
        expert_parallel.all_to_all_single_autograd = refuse


def spoil_an_expert(model, rank):
    if rank == 1:
        model.model.layers[2].mlp.experts.down_proj[3] *= -5


def scale_the_last_norm(model, rank):
    model.model.norm.weight *= 1.01


def skip_a_layer(model, rank):
    if rank == 1:
        model.model.layers[-1].forward = lambda states, **_: states


def lose_a_layer(model, rank):
    if rank == 0:
        model.model.layers[1] = PipelineIdentityLayer()


def round_between_stages(model, rank):
    communicate = model._pp_stage.communicate

    def rounding(operation, *, tensor=None, **options):
        return communicate(operation, tensor=tensor if tensor is None else tensor.half(), **options)

    model._pp_stage.communicate = rounding


def untie_the_last_stage(model, rank):
    if rank == 1:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.roll(1, 0), requires_grad=False)


FAULTS = {
    "none": lambda model, rank: None,
    "a wrong expert on a stage": spoil_an_expert,
    "a wrong norm": scale_the_last_norm,
    "swapped experts": swap_experts,
    "a dropped token": drop_a_token(0),
    "a full rank drops tokens": drop_tokens_beside_an_idle_rank,
    "raises": raise_in_the_all_to_all,
    "a skipped layer": skip_a_layer,
    "a lost layer": lose_a_layer,
    "rounded activations": round_between_stages,
    "untied": untie_the_last_stage,
}
