"""transformers' processor, whose output is taken apart into ids and tiles."""

import importlib
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from harness.core.failures import describe_error
from harness.core.inputs import Conversation, Message
from harness.golden.sketch import Floats
from harness.images.drawing import Picture, gradients
from harness.images.files import lacks_pillow
from harness.images.prompts import PATCH
from harness.protocol import Unsupported
from harness.reference import architecture
from harness.support import trust
from harness.tokenizer.conversations import for_a_template, render
from harness.tokenizer.tokenizing import load_tokenizer

IMAGE_PART = {"type": "image"}
_TYPE_IDS = ("token_type_ids", "mm_token_type_ids")  # each marks the positions of images
_OF_TEXT = ("input_ids", "attention_mask", *_TYPE_IDS)
_GRID, _SIZES, _MASK = "image_grid_thw", "image_sizes", "pixel_attention_mask"
_BEFORE, _AFTER = "Aaaa", "Zzzz"


class ImageProcessor:
    """A folder's processor for images alone. Raises `Unsupported`."""

    def __init__(self, path: str) -> None:
        if lacking := lacks_pillow():
            raise Unsupported(lacking)
        if not any(Path(path).glob("*processor_config.json")):
            raise Unsupported(f"{path} has no image processor (preprocessor_config.json)")
        try:
            self.own = transformers.AutoImageProcessor.from_pretrained(path, trust_remote_code=trust.remote_code)
        except Exception as error:
            raise Unsupported(f"the image processor of {path} does not load: {describe_error(error)}") from error

    def tiles(self, images: Sequence[Picture]) -> list[Floats]:
        return self._tiles_in(self.own(_for_pillow(images), return_tensors="pt"))

    @property
    def settings(self) -> dict[str, Any]:
        """With the defaults of its class."""
        return dict(json.loads(self.own.to_json_string())) | {"class": type(self.own).__name__}

    @property
    def scale(self) -> tuple[Floats, Floats]:
        """For each channel, the level that becomes 0, and the levels that make 1."""
        own = self.own
        normalizes, step = getattr(own, "do_normalize", False), own.rescale_factor if own.do_rescale else 1
        mean, spread = (own.image_mean, own.image_std) if normalizes else (0, 1)
        return np.broadcast_to(mean, 3) / step, np.broadcast_to(spread, 3) / step

    def in_levels(self, tiles: Sequence[Floats]) -> list[Floats]:
        mean, spread = (each.astype(np.float32)[:, None, None] for each in self.scale)
        return [tile.astype(np.float32) * spread + mean for tile in tiles]

    def _tiles_in(self, given: Any) -> list[Floats]:
        values = given["pixel_values"].float()
        if _GRID in given and values.ndim == 2:
            patches = values.split(given[_GRID].prod(dim=1).tolist())
            tiles = [self._joined(own, *grid[1:]) for own, grid in zip(patches, given[_GRID].tolist(), strict=True)]
        elif _SIZES in given and values.ndim == 4:
            tiles = [tile[:, :high, :wide] for tile, (high, wide) in zip(values, given[_SIZES], strict=True)]
        elif values.ndim in (4, 5) and values.shape[-3] == 3:
            tiles = list(values.flatten(0, -4))
        else:
            raise Unsupported(f"the harness does not know how {type(self.own).__name__} lays out its pixels")
        return [tile.numpy().astype(np.float16) for tile in tiles]

    def _joined(self, patches: Any, rows: int, columns: int) -> Any:
        """Qwen lists its patches by the squares that are merged later, and has each twice, as a video's frames."""
        side, merged = self.own.patch_size, self.own.merge_size
        squares = patches.reshape(rows // merged, columns // merged, merged, merged, 3, -1, side, side)[..., 0, :, :]
        return squares.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * side, columns * side)

    def _cut(self, tile: Any) -> Any:
        """Undoes `_joined`."""
        side, merged, frames = self.own.patch_size, self.own.merge_size, self.own.temporal_patch_size
        squares = tile.reshape(3, -1, merged, side, tile.shape[2] // side // merged, merged, side)
        patches = squares.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, 1, side * side)
        return patches.expand(-1, -1, frames, -1).flatten(1)


class Processor(ImageProcessor):
    """A folder's whole processor, which also writes a conversation and puts the images' tokens into it."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.tokenizer, config = load_tokenizer(path), architecture.config_in(path)
        try:
            self._whole = _without_other_media(path, config, image_processor=self.own, tokenizer=self.tokenizer)
            self.image_id: int = getattr(config, "image_token_id", None) or config.image_token_index
            self._trial = self._called(self._placeholder, [gradients(120, 90)])
        except Exception as error:
            raise Unsupported(f"the processor of {path} does not load: {describe_error(error)}") from error
        given, again = self._trial, self.pixel_inputs(self._tiles_in(self._trial))
        for name in (name for name in given if name not in _OF_TEXT):
            own = torch.as_tensor(given[name]).float()
            if name not in again or again[name].shape != own.shape or (again[name].float() - own).abs().max() > 0.01:
                raise Unsupported(f"the harness does not know the {name} of {type(self._whole).__name__}")

    def written(self, messages: list[Message], options: dict[str, Any]) -> str:
        """Processors' templates take each content as a list of parts."""
        texts, options = for_a_template(Conversation([x | {"content": ""} for x in messages], options))
        contents = [message.get("content") or "" for message in messages]
        parts = [[{"type": "text", "text": x}] if isinstance(x, str) else x for x in contents]
        messages = [message | {"content": own} for message, own in zip(texts, parts, strict=True)]
        if not self._whole.chat_template:
            return "".join(part.get("text", self._whole.image_token) for own in parts for part in own)
        return render(self._whole, messages, add_generation_prompt=True, **options)

    def pieces(self, text: str) -> list[str]:
        return text.split(self._placeholder)

    def joined(self, pieces: Sequence[str]) -> str:
        return self._placeholder.join(pieces)

    def adds_special_tokens(self, text: str) -> bool:
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))

    def process(self, text: str, images: Sequence[Picture]) -> tuple[list[int], list[Floats]]:
        """The ids, with `PATCH` for each embedding of an image, and the tiles."""
        given = self._called(text, images)
        return [PATCH if x == self.image_id else x for x in given["input_ids"][0].tolist()], self._tiles_in(given)

    def text_inputs(self, ids: Sequence[int]) -> dict[str, Any]:
        is_image = (own := torch.tensor([ids])) == PATCH
        inputs = {"input_ids": own.masked_fill(is_image, self.image_id), "attention_mask": torch.ones_like(own)}
        return inputs | {name: is_image.long() for name in _TYPE_IDS if name in self._trial}

    def pixel_inputs(self, tiles: Sequence[Floats]) -> dict[str, Any]:
        """The tiles in the form that the model takes."""
        own = [torch.from_numpy(tile.astype(np.float32)) for tile in tiles]
        sizes = torch.tensor([tile.shape[1:] for tile in own])
        if _GRID in self._trial:
            grid = torch.nn.functional.pad(sizes // self.own.patch_size, (1, 0), value=1)
            return {"pixel_values": torch.cat(list(map(self._cut, own))), _GRID: grid}
        high, wide = sizes.amax(dim=0).tolist()
        values = torch.stack([torch.nn.functional.pad(x, (0, wide - x.shape[2], 0, high - x.shape[1])) for x in own])
        values = values[None] if self._trial["pixel_values"].ndim == 5 else values
        known = {"pixel_values": values, _SIZES: sizes, _MASK: torch.ones_like(values[..., 0, :, :], dtype=torch.bool)}
        return {name: value for name, value in known.items() if name in self._trial}

    @cached_property
    def _placeholder(self) -> str:
        """All that the template writes for an image. An engine puts its own tokens in the place of that."""
        parts = [{"type": "text", "text": _BEFORE}, IMAGE_PART, {"type": "text", "text": _AFTER}]
        between = self.written([{"role": "user", "content": parts}], {}).partition(_BEFORE)[2].partition(_AFTER)[0]
        return between.strip() or str(self._whole.image_token)

    def _called(self, text: str, images: Sequence[Picture]) -> Any:
        adds = self.adds_special_tokens(text)
        return self._whole(text=[text], images=[_for_pillow(images)], add_special_tokens=adds, return_tensors="pt")


def _for_pillow(images: Sequence[Picture]) -> list[Any]:
    """A processor would have to guess which axis of an array has the channels."""
    from PIL import Image

    return list(map(Image.fromarray, images))


def _without_other_media(path: str, config: Any, **parts: Any) -> Any:
    """The model's own processor class. AutoProcessor would load its part for videos too, which takes torchvision."""
    from transformers.models.auto import processing_auto

    settings, _ = transformers.ProcessorMixin.get_processor_dict(os.fspath(path))
    name = settings.get("processor_class") or processing_auto.PROCESSOR_MAPPING_NAMES[config.model_type]
    if name == "PixtralProcessor" and not importlib.util.find_spec("torchvision"):
        # It takes one function of sizes from the module for torchvision. That for Pillow has it too.
        package = "transformers.models.pixtral"
        sys.modules[f"{package}.image_processing_pixtral"] = importlib.import_module(
            f"{package}.image_processing_pil_pixtral"
        )
        kind = importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    else:
        kind = getattr(transformers, name)
    taken = inspect.signature(kind.__init__).parameters
    given = {key: value for key, value in settings.items() if key in taken} | dict.fromkeys(kind.get_attributes())
    lenient = type(name, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    whole = lenient(**given | parts)
    whole.chat_template = whole.chat_template or parts["tokenizer"].chat_template
    return whole
