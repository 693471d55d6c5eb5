"""Encoders and classifiers of images: the hidden states of each position, and the outputs of a pooler and a head."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.backends.client import BackendClient
from harness.core.inputs import images_in
from harness.golden.golden import Input
from harness.images.drawing import drawn
from harness.images.files import read_image
from harness.protocol import Unsupported
from harness.reference.recording.encoder import POOLED_PROMPTS, EncoderRecording
from harness.reference.vision.processor import ImageProcessor
from harness.support.errors import HarnessError

_DRAWN = 3  # of each group. An image has dozens of positions at least.


class ImageRecording(EncoderRecording):
    """An entry's prompt only counts its positions."""

    def _load_processing(self) -> None:
        if self._given.own_prompts:
            raise HarnessError(f"A {self._config.model_type} model takes images, not text. Give it image files.")
        try:
            self._processor = ImageProcessor(self._path)
            (tile,) = self._processor.tiles([drawn("", 320, 240)])
        except Unsupported as error:
            raise HarnessError(f"The reference takes images, and cannot be given any: {error}") from error
        self.image_shape, self.image_scale = tile.shape, tuple(np.concatenate(self._processor.scale).tolist())
        self.tokenizer, self.vocabulary = None, []

    @property
    def end_ids(self) -> list[int]:
        return []

    def special_ids(self) -> dict[str, int]:
        return {}

    def set_up(self) -> None:
        """The golden keeps each of the user's images as the processor makes it, so that a check needs no Pillow."""
        sources = [source for prompt in self._given.image_prompts for source in images_in(prompt)]
        for number, source in enumerate(sources, 1):
            (levels,) = self._processor.in_levels(self._processor.tiles([read_image(source)]))
            if levels.shape != self.image_shape:
                raise HarnessError(
                    "The reference's image processor gives images of several sizes, which is not checked."
                )
            self.clips[name := f"image {number}"] = np.rint(levels).astype(np.int16)
            self.prompts.append(_image(name, "text", name if source.startswith("data:") else Path(source).name))
        self.prompts += [_image(f"drawn image {number}", "text") for number in range(1, _DRAWN + 1)]

    def inputs(self, client: BackendClient) -> list[Input]:
        positions = [0] * len(client.backend.encode([client.request(self.prompts[0])])[0].states)
        items = [*self.prompts, *(_image(f"noisy image {number}", "random") for number in range(1, _DRAWN + 1))]
        items = [replace(item, prompt=positions) for item in items]
        more = [replace(_image(f"further image {n}", ""), prompt=positions) for n in range(1, POOLED_PROMPTS // 2 + 1)]
        states = [replace(item, kind="states", target=positions) for item in items]
        return states + self._of_its_outputs(client, [*items, *more], [*items, *more])


def _image(name: str, group: str, text: str = "") -> Input:
    return Input(name=name, group=group, prompt=[], image=name, text=text or name)
