"""Resizing as engines write it for themselves: each new pixel is mixed from its nearest neighbours alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

Places = Callable[[Any, int, int], Any]  # of the new pixels among the old, given their numbers and both counts

# By name: how many neighbours along an axis are mixed, and where the new pixels lie.
PLAIN_FILTERS: dict[str, tuple[int, Places]] = {
    "plain bilinear, with no antialiasing": (2, lambda x, old, new: (x + 0.5) * old / new - 0.5),
    "plain bilinear, with no antialiasing, and shifted by up to a pixel": (2, lambda x, old, new: x * (old - 1) / new),
    "plain bicubic, with no antialiasing, and shifted by half a pixel": (4, lambda x, old, new: x * old / new),
}


def plain_resize(neighbours: int, places_of: Places, image: Any, size: tuple[int, int]) -> Any:
    """Takes and gives one of Pillow's images. A polynomial is laid through the neighbours."""
    from PIL import Image

    if size == image.size:
        return image
    values, offsets = np.array(image, np.float32), np.arange(neighbours) - (neighbours // 2 - 1)
    for length in size[::-1]:
        places = np.clip(places_of(np.arange(length), len(values), length), 0, len(values) - 1)
        before, share, mixed = places.astype(int), (places % 1).astype(np.float32), np.float32(0)
        for offset in offsets:
            weight = np.prod([(share - other) / (offset - other) for other in offsets if other != offset], axis=0)
            mixed = mixed + values[np.clip(before + offset, 0, len(values) - 1)] * weight[:, None, None].astype(
                np.float32
            )
        values = np.swapaxes(mixed, 0, 1)
    return Image.fromarray(values.clip(0, 255).round().astype(np.uint8))
