"""A checkpoint's tensors under the names that transformers gives them, each with the type that it is stored in."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.core.failures import describe_error
from harness.golden.checksums import layer_of
from harness.golden.head import HEAD_MODULE
from harness.protocol import Unsupported
from harness.reference import architecture
from harness.reference.checkpoint import StoredCheckpoint
from harness.reference.model import attach_own_head, from_tensors
from harness.reference.weights import ModelWeights, all_modules, is_linear
from harness.support.spelling import counted
from harness.weights.by_name import CastType
from harness.weights.calibrated import cache_name
from harness.weights.comparison import TensorComparison, Unpaired
from harness.weights.grids import GridType, InputRounding
from harness.weights.source import Tensor
from harness.weights.types import TensorType


class LoadedWeights:
    """transformers renames, stacks and ties the tensors as it loads them. Each matrix remembers which it is made of."""

    def __init__(self, folder: Path) -> None:
        try:
            self._checkpoint = StoredCheckpoint(folder)
            config = architecture.config_in(str(folder))
            self._model = from_tensors(folder, config, "float32", self._checkpoint.streamed())
            attach_own_head(self._model, str(folder), config)
        except Unsupported:
            raise
        except Exception as error:  # the cell, which loads it too, has the verdict
            raise Unsupported(f"the checkpoint does not load: {describe_error(error)}") from error
        weights = ModelWeights(self._model, all_modules)
        self._slots, self._untyped = weights.slots, weights.untied_parameters()
        self._refuse_rearranged()
        self.tensors: Mapping[str, Tensor] = {
            name: replace(x, type=self._type_of(name)) for name, x in self._untyped.items()
        }

    def parts(self, name: str) -> Sequence[Tensor]:
        matrices = [self._checkpoint.quantized.get(origin) for origin in self._origins(name)]
        return [x.tensor for x in matrices if x] if matrices and all(matrices) else [self.tensors[name]]

    def cache_scales(self) -> Mapping[str, Sequence[InputRounding]]:
        return self._checkpoint.cache_scales

    def remarks(self) -> Iterator[TensorComparison]:
        quantized, scheme = self._checkpoint.quantized, self._checkpoint.scheme
        for name in self._model.unexpected_keys:
            yield TensorComparison(name=name, rows=1 << 10, width=0, unpaired=Unpaired.EXTRA)
        yield from (_faulty(name, matrix.fault) for name, matrix in quantized.items() if matrix.fault)
        if scheme and scheme.cache_scales_by:
            yield from self._wrong_cache_scales(scheme.cache_scales_by)
        # Where it has neither a scale nor a place on the list, an engine looks for scales that are not there.
        for name in (name for name, slot in ModelWeights(self._model).slots.items() if is_linear(slot.module)):
            for origin in (x for x in self._origins(name) if x not in quantized and _is_its_own(x, name)):
                if scheme and scheme.must_be_quantized(origin.removesuffix(".weight")):
                    yield _faulty(
                        origin, "is not quantized, and quantization_config does not list it among those that are not"
                    )

    def _wrong_cache_scales(self, strategy: str) -> Iterator[TensorComparison]:
        config = self._model.config.get_text_config()
        count = 1 if strategy == "tensor" else getattr(config, "num_key_value_heads", config.num_attention_heads)
        layers = {
            layer_of(name)
            for name in ModelWeights(self._model).slots
            if name.endswith(("k_proj.weight", "qkv_proj.weight"))
        }
        for layer, of_values in itertools.product(sorted(x for x in layers if x is not None), (False, True)):
            name = cache_name(layer, of_values=of_values)
            if (found := len(self._checkpoint.cache_scales.get(name, ()))) != count:
                yield _faulty(name, f"has {counted(found, 'value')}, and kv_cache_scheme calls for {count}")

    def _refuse_rearranged(self) -> None:
        """A quantized matrix that transformers cuts up or transposes as it loads it has lost its scales."""
        placed = {origin for weight in self._model.parameters() for origin in getattr(weight, "origins", ())}
        unplaced = [name for name, x in self._untyped.items() if x.width and not self._origins(name)]
        if unplaced and (lost := sorted(self._checkpoint.quantized.keys() - placed - {*self._model.unexpected_keys})):
            raise Unsupported(f"transformers rearranges {lost[0]} as it loads it, and the harness cannot follow that")

    def _origins(self, name: str) -> Sequence[str]:
        return getattr(self._slots[name].weight, "origins", ())

    def _type_of(self, name: str) -> TensorType:
        if name.startswith(HEAD_MODULE):
            return CastType("float32")
        origins = self._origins(name)
        kinds = [self._checkpoint.quantized[x].tensor.type for x in origins if x in self._checkpoint.quantized]
        if not kinds:
            return CastType(self._checkpoint.dtype_of(origins[0] if origins else name))
        first = kinds[0]
        assert isinstance(first, GridType)
        # Experts run as one module, so their inputs get one rounding.
        return replace(first, inputs=replace(first.inputs, scale=None)) if first.inputs and len(kinds) > 1 else first


def _is_its_own(origin: str, name: str) -> bool:
    """An output layer may be tied to the embedding."""
    return "lm_head" not in name or "lm_head" in origin


def _faulty(name: str, fault: str) -> TensorComparison:
    return TensorComparison(name=name, rows=1, width=1, fault=fault)
