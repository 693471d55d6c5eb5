"""An mmproj file as an artifact: a vision tower and its projector, with the settings of its image processor."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from harness.artifact import Artifact
from harness.core.finding import OUTPUT, SETTINGS, WITH_THE_REFERENCE, Finding, checked, not_examined, wrong
from harness.core.roundings import AsArtifact
from harness.engines.llama_cpp.file import Gguf, best_mmproj, is_an_mmproj, non_finite_in, read_gguf
from harness.engines.llama_cpp.inventory import file_item
from harness.engines.llama_cpp.kernels import GgmlKernels
from harness.engines.llama_cpp.settings import LlamaSettings
from harness.engines.llama_cpp.weights import GgufWeights
from harness.golden.checksums import layer_of
from harness.golden.declared import Declared, image_settings_in
from harness.images.prompts import VISION
from harness.inventory import settings
from harness.support.errors import HarnessError
from harness.weights.source import Rows, Tensor

_OWN = "clip.vision."
_WIDTH = f"{_OWN}projection_dim"
_ROW_END = "v.token_embd.img_break"  # a row of the text model's embeddings, which the tower's output has
_PATCHES = "v.patch_embd.weight"
# By the rest of a key: where the tower's config has it.
_OF_THE_TOWER = {
    "block_count": ("num_hidden_layers", "depth"),
    "attention.head_count": ("num_attention_heads", "num_heads"),
    "patch_size": ("patch_size",),
}
_OF_THE_PROCESSOR = ("image_mean", "image_std")
# Each acts on every image, so the size of its tiles or their embeddings show it.
_SHOWN_BY_IMAGES = re.compile(
    r"clip\.(has_(vision|audio|text)_encoder|(vision\.)?projector_type|use_(gelu|silu)|vision\.(image_size|projection_dim|"
    r"embedding_length|feed_forward_length|attention\.(layer_norm_epsilon|head_count_kv)|projector\.scale_factor|"
    r"preproc_image_size|spatial_merge_size|n_wa_pattern|window_size|is_deepstack_layers|image_m(in|ax)_pixels))"
)


class Mmproj(Artifact):
    is_a_tower = has_own_rounding = True

    def __init__(self, path: Path) -> None:
        self.path, self.file = path, read_gguf(path)
        if self.file.architecture != "clip":
            raise HarnessError(f"{path} is not an mmproj file. Give the one that the converter writes with --mmproj.")

    def weights(self) -> "_TowerWeights":
        return _TowerWeights(self.file)

    def kernels(self, run: AsArtifact) -> GgmlKernels:
        """The tower has no cache, so the types of that do not bear on it. It errs no more on like values."""
        own = LlamaSettings(flash_attention=run.options.get("flash_attention"))
        return GgmlKernels(own, run=replace(run, on_images=False), gelu_by_tanh=True)

    def non_finite(self) -> dict[str, int]:
        return non_finite_in(self.file)

    def items(self, reference: Declared, originals: Path | None) -> Iterator[Finding]:
        tower, processor = reference.config.get(VISION) or {}, image_settings_in(originals) if originals else {}
        for key, value in self.file.metadata.items():
            rest = key.removeprefix(_OWN)
            if rest in _OF_THE_TOWER:
                yield settings.compared(key, value, [tower[x] for x in _OF_THE_TOWER[rest] if x in tower])
            elif rest in _OF_THE_PROCESSOR and rest in processor:
                yield settings.compared(key, value, [processor[rest]])
            elif rest in _OF_THE_PROCESSOR:
                yield (
                    checked(key, "image-colours", OUTPUT)
                    if originals
                    else not_examined(key, "it needs the reference's image processor", advice=WITH_THE_REFERENCE)
                )
            elif _SHOWN_BY_IMAGES.fullmatch(key):
                yield checked(key, OUTPUT)
            elif key.startswith("clip.audio."):
                yield not_examined("its audio tower", "audio into a language model is not checked", gap="audio-tower")
            else:
                yield file_item(self.file, key, value, reference) if key.startswith("general.") else not_examined(key)
        if (own := self._activation) != (due := _activation_of(tower)) and due:
            yield wrong(
                "the activation (clip.use_gelu, clip.use_silu)", f"is {own}, and the reference's is {due}", SETTINGS
            )

    @property
    def _activation(self) -> str:
        metadata = self.file.metadata
        return "GELU" if metadata.get("clip.use_gelu") else "SiLU" if metadata.get("clip.use_silu") else "quick GELU"


def _activation_of(tower: Mapping[str, Any]) -> str:
    known = {
        "gelu": "GELU",
        "gelu_pytorch_tanh": "GELU",
        "gelu_new": "GELU",
        "quick_gelu": "quick GELU",
        "silu": "SiLU",
    }
    return known.get(tower.get("hidden_act", ""), "")


def mmproj_beside(model: Gguf) -> Path | None:
    """One folder may hold several models. A file whose embeddings have the width of another of them is that one's."""
    first, files = model.parts[0], sorted(model.parts[0].parent.glob("*.gguf"))
    towers = {file.name: _width_in(file) for file in files if is_an_mmproj(file.name)}
    names = [name for name, width in towers.items() if width in (None, _width_of(model))]
    if towers and not names:
        others = {_width_in(file) for file in files if file.name not in towers}
        names = [name for name, width in towers.items() if width not in others]
    return first.with_name(best_mmproj(first.name, names)) if names else None


def _width_in(file: Path) -> int | None:
    with contextlib.suppress(HarnessError):  # a damaged one is an error once it is used
        return _width_of(read_gguf(file))
    return None


def _width_of(file: Gguf) -> int | None:
    return file.metadata.get(_WIDTH) or file.metadata.get(f"{file.architecture}.embedding_length")


class _TowerWeights(GgufWeights):
    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """The projector's parts are numbered as layers are, and lose that number here."""
        stored = {
            name: x for name, x in super().tensors.items() if name != _ROW_END and not name.startswith(("a.", "mm.a."))
        }
        if second := stored.pop(f"{_PATCHES}.1", None):
            stored[_PATCHES] = _with_both_frames(stored[_PATCHES], second)
        names = {name: name if ".blk." in name else re.sub(r"\.(\d+)\.", r"_\1.", name) for name in stored}
        return {
            names[name]: replace(tensor, name=names[name], is_lookup="position_embd" in name)
            for name, tensor in stored.items()
        }

    def near(self, wanted: Tensor) -> Iterable[Tensor]:
        in_a_block = re.search(r"\.(layers|blocks)\.\d", wanted.name)
        return self._by_layer.get(layer_of(wanted.name) if in_a_block else None, [])


def _with_both_frames(first: Tensor, second: Tensor) -> Tensor:
    """Qwen embeds two frames of a video at once. The converter stores the kernel of each by itself."""

    def read(rows: Rows) -> Any:
        frames = np.stack([each.read(rows).reshape(-1, 3, first.width // 3) for each in (first, second)], axis=2)
        return frames.reshape(len(frames), -1)

    return replace(first, shape=(first.rows, 2 * first.width), axes=(), read=read)
