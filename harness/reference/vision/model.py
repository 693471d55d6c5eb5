"""A transformers model on images, one link at a time."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch

from harness.golden.sketch import Floats
from harness.images.prompts import ImagePrompt, Seen, tiles_to_encode
from harness.protocol import Unsupported
from harness.reference.vision.processor import Processor

_DEEPER = "deepstack_features"  # Qwen3-VL's, which are added to the decoder's first layers


class VisionModel:
    def __init__(self, model: Any, processor: Processor) -> None:
        self.model, self.processor = model, processor
        owners = [each for each in (model.base_model, model) if hasattr(each, "get_image_features")]
        if not owners:
            raise Unsupported(f"the harness runs {type(model).__name__} without a tower")
        self._owner = owners[0]
        self._features: Any = None  # the tower's last output, whose form the decoder takes

    def see(self, prompt: ImagePrompt) -> Seen:
        """`ImageInput`, for a checkpoint under test."""
        ids, tiles = self.processor.process(self.processor.written(prompt.messages, prompt.options), prompt.images)
        if not prompt.is_run:
            return Seen(ids=ids, tiles=tiles)
        sources = tiles_to_encode(tiles)
        encoded = {number: self.embed(tiles[number]) for number in sorted(set(sources))}
        embeddings = [encoded[number] for number in sources]
        return Seen(
            ids=ids, tiles=tiles, embeddings=embeddings, logits=self.logits(ids, prompt.target, tiles, embeddings)
        )

    def embed(self, tile: Floats) -> Floats:
        """The output of the tower and the projector: one row for each of the tile's positions."""
        features = self._owner.get_image_features(**self._placed(self.processor.pixel_inputs([tile])))
        if getattr(features, "pooler_output", None) is None:
            raise Unsupported("images are checked only with transformers 5")
        self._features, parts = features, [features.pooler_output, *(getattr(features, _DEEPER, None) or ())]
        rows = [torch.cat([each.reshape(-1, each.shape[-1]) for each in part]) for part in parts]
        return np.asarray(torch.cat(rows, dim=1).float().cpu().numpy())

    def token_embedding(self, token: int) -> Floats:
        ids = torch.tensor([token], device=self.model.device)
        return np.asarray(self.model.get_input_embeddings()(ids).float().cpu().numpy())

    def whole(self, ids: Sequence[int], target: Sequence[int], tiles: Sequence[Floats]) -> Floats:
        return self.logits(ids, target, tiles, list(map(self.embed, tiles)))

    def logits(
        self,
        ids: Sequence[int],
        target: Sequence[int],
        tiles: Sequence[Floats],
        embeddings: Sequence[Floats],
        markers: Mapping[int, Floats] | None = None,
    ) -> Floats:
        """The decoder on these embeddings in place of its tower's."""
        if self._features is None:
            self.embed(min(tiles, key=np.size))
        inputs = self.processor.text_inputs([*ids, *target[:-1]]) | self.processor.pixel_inputs(tiles)

        def with_markers(_: Any, given: tuple[Any, ...], output: Any) -> None:
            for token, row in (markers or {}).items():
                output[given[0] == token] = torch.tensor(row).to(output)

        with contextlib.ExitStack() as stack:
            features = self._as_features(np.concatenate(embeddings))
            stack.enter_context(mock.patch.object(self._owner, "get_image_features", return_value=features))
            stack.enter_context(self.model.get_input_embeddings().register_forward_hook(with_markers))
            logits = self.model(**self._placed(inputs), use_cache=False, logits_to_keep=len(target)).logits
        return np.asarray(logits[0, -len(target) :].float().cpu().numpy())

    def _as_features(self, rows: Floats) -> Any:
        features = copy.copy(self._features)
        deeper = getattr(features, _DEEPER, None) or ()
        first, *others = torch.tensor(rows).to(self.model.device, self.model.dtype).chunk(1 + len(deeper), dim=1)
        features.pooler_output = first[None] if torch.is_tensor(features.pooler_output) else [first]
        if deeper:
            setattr(features, _DEEPER, [x if torch.is_tensor(deeper[0]) else [x] for x in others])
        return features

    def _placed(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        device, dtype = self.model.device, self.model.dtype
        return {name: x.to(device, dtype if x.is_floating_point() else x.dtype) for name, x in inputs.items()}
