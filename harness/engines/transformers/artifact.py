"""A Hugging Face folder other than the reference's: merged, saved again, cast or quantized."""

import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.artifact import Artifact, TokenizerSource
from harness.core.finding import SETTINGS, Finding, checked, not_examined, out_of_scope, wrong
from harness.golden.declared import Declared
from harness.golden.golden import Facts
from harness.inventory import settings
from harness.inventory.side_files import missing_files, side_files
from harness.protocol import Loaded, Unsupported
from harness.reference.checkpoint_files import weight_files
from harness.support.dtypes import QUANTIZED
from harness.support.files import read_table
from harness.weights.by_name import NamedSource
from harness.weights.comparison import TensorComparison
from harness.weights.finite import is_cut_short, non_finite_in_safetensors
from harness.weights.grids import InputRounding
from harness.weights.schemes import RECIPE, SECOND_CONFIGS, scheme_in, second_config
from harness.weights.schemes.base import Scheme
from harness.weights.source import Tensor

STREAM = "stream"  # the option of `load` that leaves the matrices in their files
_SAME_KEYS = {"exclude_modules": "ignore"}  # ModelOpt's, in its two files
_NO_KERNELS = "a checkpoint is dequantized to be checked"
_OTHER_SCHEME = "Check a checkpoint in a scheme that the harness reads, or a server that runs this one."


class CheckpointWeights(NamedSource):
    """Reading them takes transformers, so it is done in a worker."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _loaded(self) -> Any:
        return pkgutil.resolve_name("harness.engines.transformers.weights:LoadedWeights")(self._folder)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        return dict(self._loaded.tensors)

    def parts(self, name: str) -> Sequence[Tensor]:
        return list(self._loaded.parts(name))

    def cache_scales(self) -> Mapping[str, Sequence[InputRounding]]:
        return dict(self._loaded.cache_scales())

    def remarks(self) -> Iterator[TensorComparison]:
        yield from self._loaded.remarks()


class Checkpoint(Artifact):
    computes_as_the_reference = True

    def __init__(self, path: Path) -> None:
        self.path, self._unknown = path, ""
        self.scheme: Scheme | None = None
        try:
            self.scheme = scheme_in(path) if (path / "config.json").is_file() else None
        except Unsupported as error:
            self._unknown = str(error)
        self._cut_short = [file for file in sorted(path.glob("*.safetensors")) if is_cut_short(file)]
        self.has_own_rounding = self.is_held_to_activations = bool(self.scheme)

    def type_name(self) -> str:
        return self.scheme.name if self.scheme else ""

    def precisions(self, device: str) -> list[str]:
        """transformers loads a checkpoint in the dtype that its config names, and float16 can overflow."""
        config = Declared(written=read_table(file) if (file := self.model_config()) else {})
        half = ["float16"] if "float16" in config.values("dtype", "torch_dtype") else []
        return ["float32", *half, *([QUANTIZED] if self.scheme and self.scheme.rounds_inputs else [])]

    def contents(self) -> Loaded | None:
        return Loaded(computed="", stored=[self.scheme.name]) if self.scheme else None

    def model_config(self) -> Path | None:
        return file if (file := self.path / "config.json").is_file() else None

    def may_hold(self, tower: str) -> bool:
        return bool((file := self.model_config()) and read_table(file).get(tower))

    def tokenizers(self) -> list[TokenizerSource]:
        return [TokenizerSource(path=self.path)]

    def weights(self) -> CheckpointWeights:
        if self._unknown:
            raise Unsupported(self._unknown)
        return CheckpointWeights(self.path)

    def non_finite(self) -> dict[str, int]:
        return {} if self._cut_short else non_finite_in_safetensors(self.path)

    def other_model(self, facts: Facts) -> str:
        config = Declared(written=read_table(file) if (file := self.path / "config.json").is_file() else {})
        widths = config.values(*settings.WIDTH, "embedding_size", "word_embed_proj_dim")
        widths += config.written.get("hidden_sizes", [])[-1:]  # a ResNet's stages
        is_another = widths and facts.embedding_width not in widths
        return f"its width is {widths[0]}, and the reference's is {facts.embedding_width}" if is_another else ""

    def items(self, reference: Declared, originals: Path | None) -> Iterator[Finding]:
        weights, others = weight_files(self.path), []
        yield from (
            wrong(file.name, "is cut short: its tensors end past the end of the file", "weights")
            for file in self._cut_short
        )
        for file in self.files():
            if file in weights or file.name == RECIPE or (file.name.endswith(".index.json") and weights):
                yield checked(f"file {file.name}", "weights")
            elif file.name in SECOND_CONFIGS and self.scheme:
                yield from _second_config(file, self.scheme)
            else:
                others.append(file)
        yield from side_files(others, reference, originals)
        yield from missing_files(self.path, reference, originals) if self.model_config() else ()
        if self._unknown:
            yield not_examined("config.json: quantization_config", self._unknown, advice=_OTHER_SCHEME)
        if self.scheme:
            yield out_of_scope(f"a GPU's kernels for {self.scheme.name}", _NO_KERNELS)
            yield from _quantization_config(self.scheme)
            if (key := self.scheme.config_key) and key not in read_table(self.path / "config.json"):
                yield wrong(f"config.json: {key}", f"is missing, and {self.scheme.name} is loaded by it", "audit")


def _quantization_config(scheme: Scheme) -> Iterator[Finding]:
    for key, value in scheme.config.items():
        name = f"quantization_config: {key}"
        if key in ("quant_method", *scheme.read_keys):
            yield checked(name, "weights")
        elif key in scheme.record_keys:
            yield out_of_scope(name, _NO_KERNELS)
        elif key == "quantization_status":
            yield not_examined(name, f"it is {value}, so transformers misreads the weights, and other engines may not")
        else:
            yield not_examined(name) if value else checked(name, "weights")
    for name, group in scheme.config.get("config_groups", {}).items():
        if group.get("output_activations"):
            yield not_examined(f"quantization_config: {name}'s output_activations")


def _second_config(file: Path, scheme: Scheme) -> Iterator[Finding]:
    """Some engines read this file, and others config.json."""
    for key, value in second_config(file).items():
        name, expected = f"{file.name}: {key}", scheme.config.get(key, scheme.config.get(_SAME_KEYS.get(key, "")))
        if key == "kv_cache_quant_algo":
            expected = scheme.cache and scheme.cache.name
        is_read = key in scheme.read_keys and (key in scheme.config or key in _SAME_KEYS)
        if key in _SAME_KEYS and isinstance(value, list) and isinstance(expected, list):
            value, expected = sorted(map(str, value)), sorted(map(str, expected))
        if key == "quant_method" or value == expected or settings.is_same(value, expected):
            yield checked(name, SETTINGS)
        elif is_read:
            yield wrong(name, f"is {settings.shown(value)}, and {settings.shown(expected)} in config.json", "audit")
        else:
            yield out_of_scope(name, _NO_KERNELS) if key in scheme.record_keys else not_examined(name)
