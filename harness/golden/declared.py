"""What a reference's files say of its behaviour, which an artifact's settings are held to."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.golden.head import POOLINGS
from harness.golden.parts import Part
from harness.support.errors import HarnessError
from harness.support.files import read_json, read_table

EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
QUANTIZATION_KEYS = ("quantization", "quantization_config")  # MLX reads the first, and writes both
NAMED_TEMPLATES = "additional_chat_templates"  # the folder of those beside the default one
PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")
IMAGE_PROCESSORS = ("processor_config.json", "preprocessor_config.json")
OTHER_MODALITIES = ("vision_config", "audio_config")


@dataclass(frozen=True, kw_only=True)
class Declared:
    """It is empty where neither the reference nor its golden says."""

    config: dict[str, Any] = field(default_factory=dict)  # as transformers reads it, with its defaults
    written: dict[str, Any] = field(default_factory=dict)  # config.json as it is
    generation: dict[str, Any] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)  # sentence-transformers', by their kinds
    poolings: list[str] = field(default_factory=list)
    pools_prompts: bool = True  # whether an instruction before a text counts in that pooling
    tokenizer_ends: list[int] = field(default_factory=list)  # EOS tokens that only its tokenizer names
    special_ids: dict[str, int] = field(default_factory=dict)  # its tokenizer's, by their roles
    files: dict[str, str] = field(default_factory=dict)  # the digests of its small files, by name

    def values(self, *keys: str) -> list[Any]:
        return [*values_in(self.config, keys), *values_in(self.written, keys)]

    def has_a_copy_of(self, file: Path) -> bool:
        return file.name in self.files and file.is_file() and self.files[file.name] == digest_of(file)

    @property
    def takes_images(self) -> bool:
        return any(
            config.get(key) for config in (self.config, self.written) for key in ("vision_config", "num_channels")
        )

    @property
    def end_ids(self) -> set[int]:
        return end_ids_in(self.generation or self.config | self.written)


DECLARED = Part[Declared]("settings", Declared, takes_weights=False, per_model=True)


def digest_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:32]


def values_in(config: dict[str, Any], keys: tuple[str, ...]) -> Iterator[Any]:
    """The values of these keys anywhere in a config's text model, nested ones included."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from () if key in OTHER_MODALITIES else values_in(value, keys)
        elif key in keys and value is not None:
            yield value


def end_ids_in(config: dict[str, Any]) -> set[int]:
    ends = config.get("eos_token_id")
    return {token for token in (ends if isinstance(ends, list) else [ends]) if isinstance(token, int)}


def modules_in(folder: Path) -> dict[str, str]:
    """The kind of each of sentence-transformers' modules, by its folder."""
    if not (file := folder / "modules.json").exists():
        return {}
    try:
        return {module["path"]: module["type"].rpartition(".")[2] for module in read_json(file)}
    except (LookupError, TypeError, AttributeError) as error:
        raise HarnessError(f"{file} is not a list of modules, each with a `path` and a `type`.") from error


def pooling_config_in(folder: Path) -> dict[str, Any]:
    files = [folder / path / "config.json" for path, kind in modules_in(folder).items() if kind == "Pooling"]
    return read_table(files[0]) if files and files[0].exists() else {}


def poolings_in(folder: Path) -> list[str]:
    return poolings_of(pooling_config_in(folder))


def longest_text_in(folder: Path) -> int | None:
    """The tokens at which sentence-transformers cuts a text. Its releases keep that in different files."""
    own, tokenizer, config = (
        read_table(file) if (file := folder / name).exists() else {}
        for name in ("sentence_bert_config.json", "tokenizer_config.json", "config.json")
    )
    limits = filter(None, (tokenizer.get("model_max_length"), config.get("max_position_embeddings")))
    return own.get("max_seq_length") or min(limits, default=None)


def poolings_of(config: dict[str, Any]) -> list[str]:
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    names = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}
    chosen = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    return sorted((names.get(name, name) for name in chosen), key=lambda name: (*POOLINGS, name).index(name))


def image_settings_in(folder: Path) -> dict[str, Any]:
    """transformers 5 saves them inside the whole processor's file, and looks there first."""
    whole, own = (read_table(folder / name) if (folder / name).exists() else {} for name in IMAGE_PROCESSORS)
    return dict(whole.get("image_processor") or own)
