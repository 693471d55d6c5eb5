"""What the comparison of pixels allows, and what it names."""

import numpy as np
import pytest
from PIL import Image

from harness.images.drawing import drawn
from harness.images.layout import other_layout, without_sizes
from harness.images.pixels import Aspect, compare_tiles
from harness.images.prompts import PATCH

PICTURE = drawn("test", 333, 333)


def resized(picture=PICTURE, resample=Image.BICUBIC):
    return np.array(Image.fromarray(picture).resize((256, 256), resample), np.float32).transpose(2, 0, 1)


def tiles(whole):
    return [whole[:, top : top + 128, left : left + 128] for top in (0, 128) for left in (0, 128)]


def differences(actual):
    shifted = np.pad(PICTURE, ((1, 0), (1, 0), (0, 0)), "edge")[:-1, :-1]
    return compare_tiles(tiles(resized()), actual, lambda: tiles(resized(shifted))).differences


def padded():
    whole = resized()
    whole[:, :32] = whole[:, -32:] = 0
    return whole


def test_another_correct_library_passes():
    import torch

    values = torch.tensor(PICTURE).permute(2, 0, 1)[None].float()
    own = torch.nn.functional.interpolate(values, 256, mode="bicubic", antialias=True)[0].clamp(0, 255).round()
    assert np.abs(own.numpy() - resized()).max() > 0 and differences(tiles(own.numpy())) == []


@pytest.mark.parametrize(
    ("actual", "aspect", "words"),
    [
        (tiles(resized(resample=Image.BILINEAR)), Aspect.RESIZING, "another filter"),
        (tiles(padded()), Aspect.PADDING, "pads with black where the reference stretches, in 25% of the pixels"),
        ([tiles(resized())[n] for n in (0, 2, 1, 3)], Aspect.ORDER, "the reference's tile 2 is its tile 3"),
        (tiles(resized()[::-1]), Aspect.COLOURS, "its order is BGR"),
        (tiles(resized()[[1, 2, 0]]), Aspect.COLOURS, "its order is GBR"),
        (tiles(resized() + 4), Aspect.COLOURS, "black becomes RGB [4, 4, 4]"),
        (tiles(resized(PICTURE[20:-20, 20:-20])), Aspect.CONTENT, "another picture"),
        (tiles(resized())[:3], Aspect.SIZE, "into 3 tiles"),
        (tiles(resized() * np.nan), Aspect.CONTENT, "another picture"),
    ],
)
def test_a_difference_is_named(actual, aspect, words):
    (found,) = differences(actual)
    assert (found.aspect, words in found.text) == (aspect, True), found


def test_a_wrong_order_hides_no_swapped_channels():
    actual = tiles(resized(resample=Image.BILINEAR)[::-1])[::-1]
    assert {found.aspect for found in differences(actual)} & {Aspect.ORDER, Aspect.COLOURS, Aspect.CONTENT}


def test_rows_of_another_size_are_the_same_layout():
    wide, narrow = [1, *([PATCH] * 5 + [7]) * 3, PATCH, 8], [1, *([PATCH] * 2 + [7]) * 2, PATCH, 8]
    assert without_sizes(wide) == without_sizes(narrow) != without_sizes(narrow[1:])
    assert other_layout([1, PATCH], [1, 2, PATCH], str).startswith(
        "gives the model 3 tokens where the reference gives 2"
    )
