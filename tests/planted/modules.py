"""transformers with one module that computes something else."""

from harness.engines.transformers.backend import Transformers


class HalvesOneAttention(Transformers):
    def load_model(self, load):
        model = super().load_model(load)
        model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda *call: call[2] / 2)
        return model
