"""The sizes that planning needs, from a config alone."""

import re
from typing import Any

import torch

from harness.core.shape import Shape
from harness.golden.checksums import layer_of
from harness.reference import architecture, plans
from harness.reference.miniature import FEED_FORWARD, head_counts
from harness.weights.schemes import known_scheme
from harness.weights.unpaired import kind_of

_MXFP4_BITS = 4.25  # with a scale of one byte for every 32 weights


def shape_of(config: dict[str, Any], path: str | None) -> Shape:
    parsed = architecture.config_in(path) if path else architecture.read_config(config)
    parsed.pad_token_id = 0  # a default may lie outside a small vocabulary; seeding gives it a place
    model = architecture.skeleton(parsed)
    tensors: dict[str, int] = {}
    for name, parameter in model.named_parameters():
        pattern = re.sub(r"\.\d+\.", ".*.", name)
        tensors[pattern] = tensors.get(pattern, 0) + parameter.numel()
    if parsed.model_type in plans.T5_FAMILY:
        plan = plans.t5_plan(model)
        if config.get("tie_word_embeddings") is False and "lm_head.weight" not in tensors:
            # transformers 5 ties T5's output layer until it finds a different one in the checkpoint.
            tensors["lm_head.weight"] = model.lm_head.weight.numel()
    else:
        plan = dict(getattr(model, "tp_plan", None) or getattr(model, "_tp_plan", None) or {})

    text = parsed.get_text_config(decoder=True) if hasattr(parsed, "get_text_config") else parsed
    # The decoder's view of a BART-like config has lost its head count.
    heads, kv_heads = head_counts(parsed.to_dict() | text.to_dict())
    vocabulary, width = architecture.embedding_shape(model)
    ffn = architecture.settings(parsed, *(name for name in FEED_FORWARD if name != "encoder_ffn_dim"))
    quantization = config.get("quantization_config") or {}
    scheme = known_scheme(config)
    # What a quantized checkpoint leaves unrounded is in half precision, also where its config names no dtype.
    dtype = config.get("dtype") or config.get("torch_dtype") or ("bfloat16" if quantization else "float32")
    # A config may count experts that none of its layers has.
    has_experts = any("expert" in name or "moe" in name for name in tensors)
    experts = architecture.expert_count(parsed) if has_experts else 0
    routed = max(architecture.settings(parsed, "num_experts_per_tok"), default=1) / (experts or 1)
    kinds = _kinds_of_layers(model, parsed)
    # A position goes through one side of an encoder-decoder, some of the experts, and the output layer.
    inside = sum(count * (routed if ".experts." in name else 1) for name, count in tensors.items() if ".*." in name)
    return Shape(
        model_type=parsed.model_type,
        task=architecture.task_of(parsed),
        heads=heads,
        kv_heads=kv_heads,
        experts=experts,
        width=width,
        ffn=max((size for size in ffn if isinstance(size, int)), default=4 * width),
        vocabulary=vocabulary,
        checkpoint_dtype=dtype,
        checkpoint_bytes=_checkpoint_bytes(tensors, dtype, quantization),
        tensors=tensors,
        largest_tensor=max(parameter.numel() for parameter in model.parameters()),
        largest_piece=max(_largest_piece(module, is_quantized=bool(scheme)) for module in model.modules()),
        streamable=quantization.get("quant_method", "") == "mxfp4" or not quantization or bool(scheme),
        layers=len(kinds),
        first_layers=min(len(kinds), max([2, *(kinds.index(kind) + 1 for kind in kinds)])),
        products_a_position=int(inside / (2 if parsed.is_encoder_decoder else 1)) + vocabulary * width,
        tp_plan=plan,
        ep_plan=plans.expert_plan(model),
        has_stages=plans.has_stages(model),
    )


def _kinds_of_layers(model: Any, config: Any) -> list[Any]:
    """Each layer's tensors, and the config's word for its attention."""
    shapes: dict[int, list[Any]] = {}
    for name, parameter in model.named_parameters():
        if (layer := layer_of(name)) is not None:
            shapes.setdefault(layer, []).append((kind_of(name), parameter.shape))
    words = getattr(config.get_text_config() if hasattr(config, "get_text_config") else config, "layer_types", None)
    return [(own, (words or [])[layer : layer + 1]) for layer, own in sorted(shapes.items())]


def _largest_piece(module: Any, *, is_quantized: bool) -> int:
    if is_quantized and isinstance(module, torch.nn.Linear) and module.out_features < 8 * module.in_features:
        return int(module.weight.numel())  # it is dequantized whole; the output layer is not quantized
    if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
        return 0
    return max((x[0].numel() if x.ndim > 2 else x.numel() for x in module.parameters(recurse=False)), default=0)


def _checkpoint_bytes(tensors: dict[str, int], dtype: str, quantization: dict[str, Any]) -> int:
    plain = 16 if dtype.endswith("16") else 32
    if quantization.get("quant_method") == "mxfp4":
        pattern, bits = r"experts\.\w+_proj$", _MXFP4_BITS
    else:
        # Other schemes round the weights inside the blocks.
        pattern = r"\.\*\..*weight$"
        bits = quantization.get("bits") or (4 if quantization.get("load_in_4bit") else 8 if quantization else plain)
    return int(sum(count * (bits if re.search(pattern, name) else plain) for name, count in tensors.items()) / 8)
