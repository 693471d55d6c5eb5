"""How a model can be split over ranks, in transformers' words, beyond its own tensor-parallel plan."""

import re
from typing import Any

import transformers

T5_FAMILY = ("t5", "mt5", "umt5")
# A linear layer's weight is [output, input].
T5_BY_OUTPUT = ("q", "k", "v", "wi", "wi_0", "wi_1")
T5_BY_INPUT = ("o", "wo")


def t5_plan(model: Any) -> dict[str, str]:
    """transformers has none for T5."""
    styles = dict.fromkeys(T5_BY_OUTPUT, "colwise") | dict.fromkeys(T5_BY_INPUT, "rowwise")
    return {
        re.sub(r"\.\d+\.", ".*.", name): styles[leaf]
        for name, _ in model.named_modules()
        if (leaf := name.rpartition(".")[2]) in styles
    }


def expert_plan(model: Any) -> dict[str, str]:
    """The model's rules for expert parallel."""
    return dict(getattr(model, "_ep_plan", None) or {}) if can_configure("ep_size") else {}


def has_stages(model: Any) -> bool:
    """Whether it has the modules that transformers' pipeline parallel hands out to the stages."""
    has_parts = all(hasattr(model.base_model, name) for name in ("embed_tokens", "layers", "norm"))
    return can_configure("pp_size") and has_parts and hasattr(model, "lm_head")


def can_configure(option: str) -> bool:
    distributed = getattr(getattr(transformers, "distributed", None), "DistributedConfig", None)
    return option in getattr(distributed, "__dataclass_fields__", ())
