"""The real sharded backend, with one slip in how it shards. One rank is always sound."""

import copy
from dataclasses import replace

import torch

from harness.engines.transformers import sharding, t5_sharding
from harness.engines.transformers.backend import Transformers
from harness.reference.model import from_pretrained


class Slip(Transformers):
    def load_model(self, load):
        model = super().load_model(load)
        if load.ranks > 1:
            self.slip(model, load)
        return model

    def whole(self, load):
        return from_pretrained(load.path, self.config, getattr(torch, load.dtype))


class FirstHeadsBias(Slip):
    """Every rank takes the first heads' columns of the relative position bias."""

    def slip(self, model, load):
        whole = dict(self.whole(load).named_parameters())
        for name, parameter in model.named_parameters():
            if "relative_attention_bias" in name:
                parameter.data = whole[name][:, : parameter.shape[1]].clone().to(parameter.device)


class LostReduction(Slip):
    def slip(self, model, load):
        model.encoder.block[1].layer[1].DenseReluDense.wo._forward_hooks.clear()


class MeanInsteadOfSum(Slip):
    def slip(self, model, load):
        model.decoder.block[0].layer[0].SelfAttention.o.register_forward_hook(lambda *call: call[2] / load.ranks)


class ReducedInHalfPrecision(Slip):
    def slip(self, model, load):
        for module in model.modules():
            if t5_sharding.sum_over_ranks in module._forward_hooks.values():
                module.register_forward_hook(lambda *call: call[2].half().to(call[2].dtype), prepend=True)


class DuplicatedShard(Slip):
    def slip(self, model, load):
        weight = model.decoder.block[1].layer[2].DenseReluDense.wi_0.weight
        weight.data = weight.data.clone()
        torch.distributed.broadcast(weight.data, 0)


class OneRankAstray(Slip):
    """Rank 0, which is all that a server would answer from, is right."""

    def slip(self, model, load):
        if load.rank == 1:
            model.lm_head.weight.data = model.lm_head.weight.data * 1.01


class BiasOnEveryRank(Slip):
    def slip(self, model, load):
        bias = self.whole(load).model.layers[0].self_attn.o_proj.bias
        projection = model.model.layers[0].self_attn.o_proj
        projection.register_forward_hook(lambda *call: call[2] + (load.ranks - 1) * bias.to(call[2].device))


class NotSharded(Transformers):
    def load_model(self, load):
        if load.ranks > 1:
            sharding.join_ranks(load, torch.device("cpu"))
        return super().load_model(replace(load, ranks=1, parallel=None))


class CopiesBeforeItShards(Transformers):
    def load_model(self, load):
        if load.ranks == 1:
            return super().load_model(load)
        device, dtype = torch.device("cpu"), getattr(torch, load.dtype)
        sharding.join_ranks(load, device)
        staged = copy.deepcopy(from_pretrained(load.path, self.config, dtype))
        return t5_sharding.shard(staged, rank=load.rank, ranks=load.ranks, dtype=dtype, device=device)


class KeepsItsShare(Slip):
    """Sound, and holds four times its own weights in memory that no file backs."""

    def __init__(self, load):
        super().__init__(load)
        self.ballast = [parameter.clone() for parameter in self.model.parameters() for _ in range(4)]

    def slip(self, model, load):
        pass


class GathersThroughHost(Transformers):
    """Sound. It gathers as ranks that share a GPU do, and says whether it did."""

    def __init__(self, load):
        super().__init__(load)
        if load.ranks > 1:
            sharding.gather_through_host("cpu")
            real = torch.distributed.all_gather

            def all_gather(*call, **options):
                print("gathered through the host", flush=True)
                real(*call, **options)

            torch.distributed.all_gather = all_gather
