"""Merges a PEFT adapter into its base model, and holds the result to what PEFT itself computes."""

import re
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from harness.core.failures import describe_error
from harness.reference import architecture, half_merges
from harness.reference.checkpoint import read_tensors
from harness.support.errors import HarnessError
from harness.support.files import read_table
from harness.weights.finite import half_precision_of
from harness.weights.types import BASE_DTYPE

_HEADS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "QuestionAnswering"}
_MERGING_ERROR = 1e-3  # as a share of the output's norm. Merging only changes the order of float32's sums.
_HALF_MERGES = {"merge": False, "safe merge": True}  # by PEFT's `safe_merge`


def merge(base: Path, adapter: Path, destination: Path) -> None:
    """Merges the adapter in float32. For a base in half precision, it also keeps the merges in that."""
    saved, half = read_tensors(adapter.glob("adapter_model.*")), half_precision_of(base)
    try:
        adapted, unloaded = _adapted(base, adapter, saved, torch.float32)
        loaded = set(peft.get_peft_model_state_dict(adapted, save_embedding_layers=True))
        expected, model = _output(adapted), _merged(adapted)
        if half:
            setattr(model.config, BASE_DTYPE, half)
        model.save_pretrained(destination)
        model_class = type(model)
        del model, adapted
        model = model_class.from_pretrained(destination, torch_dtype=torch.float32)
        actual = _output(model)
        if half:
            cast, rounded = _cast(model, getattr(torch, half))
            del model
            half_merges.save(destination, half, rounded, _merges_unlike(cast, base, adapter, saved, half))
    except Exception as error:
        raise HarnessError(f"The adapter cannot be merged into its base. {describe_error(error)}") from error
    # peft only warns, and would leave the base as it was.
    if unused := sorted(saved.keys() - loaded):
        raise HarnessError(
            f"The adapter does not fit its base: {len(unused)} tensors have no place, such as {unused[0]}."
        )
    if random := sorted(name for name in unloaded if not any(key.endswith(name) for key in saved)):
        raise HarnessError(f"Neither the adapter nor its base has {random[0]}, so PEFT would make it up at random.")
    if not (actual - expected).norm() <= _MERGING_ERROR * expected.norm():
        raise HarnessError("Merged into its base, the adapter gives other output than in PEFT. Give the merged model.")


def _adapted(base: Path, adapter: Path, saved: dict[str, Any], dtype: Any) -> tuple[Any, list[str]]:
    """PEFT's model, and the names of the tensors that the base lacks for it."""
    model, unloaded = _base_for(base, read_table(adapter / "adapter_config.json"), saved, dtype)
    _add_tokens(model, saved)
    return peft.PeftModel.from_pretrained(model, adapter).eval(), unloaded


def _parameters(model: Any) -> dict[str, Any]:
    return {key: getattr(module, name).detach() for key, (module, name) in half_merges.parameters_of(model).items()}


def _cast(model: Any, dtype: Any) -> tuple[dict[str, Any], list[str]]:
    """The model's parameters in that dtype, and the names of those that it changes."""
    exact = _parameters(model)
    cast = {name: x.to(dtype) for name, x in exact.items()}
    return cast, [name for name, x in exact.items() if not torch.equal(x, cast[name].float())]


def _merges_unlike(
    cast: dict[str, Any], base: Path, adapter: Path, saved: dict[str, Any], half: str
) -> dict[str, dict[str, Any]]:
    """For each way to merge in half precision, the tensors that are not the cast's."""
    merges: dict[str, dict[str, Any]] = {}
    for label, is_safe in _HALF_MERGES.items():
        own = _parameters(_merged(_adapted(base, adapter, saved, getattr(torch, half))[0], safe_merge=is_safe))
        merges[label] = {
            name: x.clone()  # tied tensors cannot be saved as they are
            for name, x in own.items()
            if x.dtype == cast[name].dtype and not torch.equal(x, cast[name])
        }
        del own
    return merges


def _base_for(base: Path, asked: dict[str, Any], saved: dict[str, Any], dtype: Any) -> tuple[Any, list[str]]:
    """The base with the head that the adapter was trained on, and the names of the tensors that it lacks for that."""
    config, options = architecture.config_in(str(base)), dict[str, Any]()
    own = (asked.get("auto_mapping") or {}).get("base_model_class") or (config.architectures or [""])[0]
    if head := _HEADS.get(asked.get("task_type", "")):
        own = f"AutoModelFor{head}"
    elif asked.get("task_type") == "FEATURE_EXTRACTION":
        own = "AutoModel"
    labels = [len(x) for name, x in saved.items() if re.search(r"\.(classifier|score)(\.\w+)?\.weight$", name)]
    if labels and "Classification" in own and min(labels) != config.num_labels:
        options = {"num_labels": min(labels), "ignore_mismatched_sizes": True}
    model_class = getattr(transformers, own, None) or architecture.auto_class(config)
    model, report = model_class.from_pretrained(base, torch_dtype=dtype, output_loading_info=True, **options)
    return model, [name for name in report["missing_keys"] if head or "pooler." not in name]


def _add_tokens(model: Any, saved: dict[str, Any]) -> None:
    """PEFT saves the whole embedding of a model whose vocabulary was resized."""
    name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    sizes = {len(x) for key, x in saved.items() if re.search(rf"\.{re.escape(name)}(\.\w+)*(?<!_B)\.weight$", key)}
    if sizes and max(sizes) != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(max(sizes), mean_resizing=False)


def _merged(adapted: Any, *, safe_merge: bool = False) -> Any:
    """PEFT adapts an embedding and the output layer that is tied to it each by itself. Merging would mix the two."""
    model = adapted.get_base_model()
    if (outputs := model.get_output_embeddings()) is None:
        return adapted.merge_and_unload(safe_merge=safe_merge)
    for layer in outputs.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
    model = adapted.merge_and_unload(safe_merge=safe_merge)
    inputs, outputs = model.get_input_embeddings(), model.get_output_embeddings()
    if torch.equal(inputs.weight, outputs.weight):
        outputs.weight = inputs.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = outputs.weight is inputs.weight
    return model


def _output(model: Any) -> Any:
    ids = torch.arange(4, 12)[None]
    with torch.no_grad():
        return model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))[0]
