"""Models that are wrong, or faithful and ruined, in ways that a wide limit would pass."""

import numpy as np


def outliers(every, factor=100):
    """For `edited_checkpoint`: a Llama's norms make some channels huge, and its matrices undo that exactly."""

    def change(tensors):
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[::every] *= factor
            elif any(part in name for part in ("q_proj.w", "k_proj.w", "v_proj.w", "gate_proj.w", "up_proj.w")):
                tensor[:, ::every] /= factor

    return change


def noise_in(part):
    """For `edited_checkpoint`: each matrix of that kind becomes noise of the same size."""

    def change(tensors):
        random = np.random.default_rng(0)
        for name in (name for name in tensors if part in name and name.endswith("weight")):
            tensors[name] = (tensors[name].std() * random.standard_normal(tensors[name].shape)).astype(np.float32)

    return change
