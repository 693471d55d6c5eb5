"""What a config says about its model, without any weights."""

import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from harness.core.failures import describe_error
from harness.golden.declared import EXPERTS, modules_in, values_in
from harness.golden.golden import LengthLimit
from harness.reference.seeded_tokens import ROBERTAS
from harness.support import trust
from harness.support.errors import HarnessError
from harness.support.files import read_json, write_json
from harness.support.messages import SETTING, Message, Phrase

_EMBEDS = "_is_an_embedder"
AUTO_CLASSES = {
    "decoder": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "encoder": "AutoModel",
    "speech": "AutoModelForSpeechSeq2Seq",
}


def read_config(values: dict[str, Any]) -> Any:
    """Goes through a file, because configs are read differently from how they are constructed."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), {key: value for key, value in values.items() if key != "auto_map"})
        _know(values, own_code=False)
        return config_in(folder)


def config_in(path: str) -> Any:
    values = read_json(Path(path, "config.json"))
    _know(values, own_code=trust.remote_code and "auto_map" in values)
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust.remote_code)
    except Exception as error:
        raise HarnessError(f"transformers refuses the model's config. {describe_error(error)}") from error
    return as_an_embedder(config, "Pooling" in modules_in(Path(path)).values())


def as_an_embedder(config: Any, is_one: bool) -> Any:
    """Marks the config of a decoder whose hidden states are its output. Only the files beside it say that."""
    if config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and is_one != hasattr(config, _EMBEDS):
        setattr(config, _EMBEDS, True) if is_one else delattr(config, _EMBEDS)
    return config


def task_of(config: Any) -> str:
    kind, own = config.model_type, getattr(config, "auto_map", {}) if trust.remote_code else {}
    if kind == "whisper":
        return "speech"
    if config.is_encoder_decoder:
        if kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES or "AutoModelForSeq2SeqLM" in own:
            return "encoder-decoder"
    elif takes_only_images(config) or _is_a_text_encoder(config):
        return "encoder"
    elif (
        kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        or "AutoModelForCausalLM" in own
        or _is_only_multimodal(config)
    ):
        return "decoder"
    raise HarnessError(
        f"A {kind} model is not a text generator, a text or image encoder, or Whisper, so it cannot be checked."
    )


def takes_only_images(config: Any) -> bool:
    """Whether it is an image classifier or its encoder, such as ViT, DINOv2 or ResNet."""
    is_a_classifier = config.model_type in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    is_usual = re.search("(Model|ForImageClassification)$", (config.architectures or ["Model"])[0])
    return bool(is_a_classifier and is_usual and hasattr(config, "num_channels") and not hasattr(config, "vocab_size"))


def _is_a_text_encoder(config: Any) -> bool:
    """A decoder that was trained with a head, or as an embedder, gives states as an encoder does, and no text."""
    if config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return not hasattr(config, "conv_kernel")  # wav2vec 2.0 is listed there, and takes audio
    is_a_decoder = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    has_a_head = re.search(
        "For(Sequence|Token)Classification$|ForQuestionAnswering$", (config.architectures or [""])[0]
    )
    return is_a_decoder and bool(has_a_head or hasattr(config, _EMBEDS))


def embedding_shape(model: Any) -> tuple[int, int]:
    """The rows and the width of its table of tokens. A model of images has none, and both are its states' width."""
    if not takes_only_images(config := model.config):
        rows, width = model.get_input_embeddings().weight.shape
        return int(rows), int(width)
    if not (width := getattr(config, "hidden_size", 0) or getattr(config, "hidden_sizes", [0])[-1]):
        raise HarnessError(
            f"The harness does not know the width of a {config.model_type} model, so it cannot be checked."
        )
    return width, width


def head_of(config: Any) -> str:
    """The kind of head that an encoder was trained with. One for pre-training is no part of what users run."""
    named = re.search(r"For(\w+Classification|QuestionAnswering|MultipleChoice)$", (config.architectures or [""])[0])
    return named[1] if named and task_of(config) == "encoder" else ""


def auto_class(config: Any) -> Any:
    name = "AutoModelForImageTextToText" if _is_only_multimodal(config) else AUTO_CLASSES[task_of(config)]
    return getattr(transformers, name)


def _is_only_multimodal(config: Any) -> bool:
    """Whether its text model has no class of its own. Given no image, the whole model runs only that part."""
    kind, multimodal = config.model_type, getattr(modeling_auto, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", ())
    is_text = config.is_encoder_decoder or kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return kind in multimodal and not is_text


def start_id(declared: Any, config: Any) -> int | None:
    """What an encoder-decoder's output starts from, by its generation config first."""
    names = ("decoder_start_token_id", "bos_token_id")
    found = (getattr(source, name, None) for name in names for source in (declared, config))
    return next((token for token in found if token is not None), None)


def skeleton(config: Any) -> Any:
    """The model's modules and shapes, with no memory behind them."""
    model_class = auto_class(config)
    try:
        with torch.device("meta"):
            model = model_class.from_config(config, trust_remote_code=trust.remote_code)
    except Exception as error:
        raise HarnessError(f"transformers cannot build a model from this config. {describe_error(error)}") from error
    model.tie_weights()
    return model


def settings(config: Any, *keys: str) -> list[Any]:
    """The values of these keys anywhere in the config's text model, nested ones included."""
    return list(values_in(config.to_dict(), keys))


def expert_count(config: Any) -> int:
    counts = settings(config, *EXPERTS)
    return max((count for count in counts if isinstance(count, int)), default=0)


def length_limits(config: Any) -> list[LengthLimit]:
    keys = {
        LengthLimit.WINDOW: ("sliding_window", "attention_chunk_size", "window_size"),
        LengthLimit.ROPE: ("original_max_position_embeddings",),
        LengthLimit.BUCKET: ("relative_attention_max_distance",),
    }
    if False in settings(config, "use_sliding_window"):
        del keys[LengthLimit.WINDOW]
    if _stretches(config):
        keys[LengthLimit.ROPE] += ("max_position_embeddings",)
    longest = max_length(config) or float("inf")
    limits = {LengthLimit(name, value) for name, names in keys.items() for value in settings(config, *names)}
    return sorted((x for x in limits if 0 < x.length < longest), key=lambda x: (x.length, x.name))


def max_length(config: Any) -> int | None:
    """The most tokens that the model takes. T5's `n_positions` is a leftover that nothing reads."""
    if _stretches(config) or settings(config, "relative_attention_num_buckets"):
        return None
    if config.model_type in ROBERTAS:
        return int(config.max_position_embeddings - config.pad_token_id - 1)
    return min(settings(config, "max_position_embeddings", "n_positions", "max_seq_len"), default=None)


def _stretches(config: Any) -> bool:
    return "dynamic" in settings(config, "rope_type", "type")


def _know(values: dict[str, Any], *, own_code: bool) -> None:
    if own_code or values.get("model_type") in transformers.CONFIG_MAPPING:
        return
    fix: Phrase = "Check `model_type`, or upgrade transformers."
    if "auto_map" in values:
        fix = Message(
            "It brings its own code, which runs only at full size, and with ", SETTING["trust_remote_code"], "."
        )
    problem = f"transformers {transformers.__version__} has no model type {values.get('model_type')!r}. "
    raise HarnessError(Message(problem, fix))
