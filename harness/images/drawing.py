"""The built-in images. They are drawn with integer arithmetic, so they are the same on every machine."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from harness.golden import stream
from harness.golden.sketch import Floats

Picture = NDArray[np.uint8]  # [height, width, 3], in RGB

_SIDE = 1024  # of the square in whose units the shapes are placed
_SHAPES = 12


def gradients(width: int, height: int) -> Picture:
    """Slow changes of colour, which differ by channel and by place. No filter of resizing changes them much."""
    x, y = _places(width, height)
    ridges = np.abs((x + 2 * y) % _SIDE - _SIDE // 2) * 2
    return np.stack([30 + each * 200 // _SIDE for each in np.broadcast_arrays(x, y, ridges)], axis=-1).astype(np.uint8)


def drawn(name: str, width: int, height: int) -> Picture:
    """Gradients with discs, boxes and fine stripes on them, whose edges show how an image was resized.

    No row or column has only one colour, so padding can be told from the image.
    """
    picture, (x, y) = gradients(width, height), _places(width, height)
    stripes = (np.arange(width) + np.arange(height)[:, None]) // 3 % 2 == 0
    for number, shape in enumerate(stream.integers(f"image/{name}", 6 * _SHAPES, 256).reshape(-1, 6)):
        across, down, radius = x - 128 - 3 * shape[0], y - 128 - 3 * shape[1], 30 + shape[2] // 3
        is_inside = across**2 + down**2 < radius**2 if number % 2 else np.maximum(abs(across), abs(down)) < radius
        picture[is_inside & stripes if number % 3 == 0 else is_inside] = shape[3:]
    return picture


def _places(width: int, height: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return np.arange(width)[None] * _SIDE // width, np.arange(height)[:, None] * _SIDE // height


def normalized(
    name: str, stored: Mapping[str, NDArray[np.int16]], shape: Sequence[int], scale: Sequence[float]
) -> Floats:
    """What an image encoder is given: one of a golden's images, or else one that is drawn at the model's size."""
    levels = stored[name] if name in stored else drawn(name, shape[2], shape[1]).transpose(2, 0, 1)
    if name.startswith("noisy"):
        levels = levels // 2 + stream.integers(name, levels.size, 128).reshape(levels.shape)
    mean, spread = np.reshape(scale, (2, 3, 1, 1))
    return np.asarray((levels - mean) / spread, np.float32)
