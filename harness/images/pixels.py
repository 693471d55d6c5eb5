"""Says how an engine's tiles differ from the reference's. All values are in levels, from 0 to 255."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from harness.golden.noise import rms
from harness.golden.sketch import Floats

# Levels, RMS over a tile. docs/figures.md has how far two correct libraries are apart, and how far two filters.
SAME_RESIZING = 0.5
# The same, over the means of blocks in which the image changes slowly. No filter moves those by more.
SAME_PICTURE = 1.5
_BLOCKS = 16  # along each side of a tile
_SLOW = 1.0  # the most that such a block's mean moves when the image is shifted by one pixel
_CLEARLY_NEARER = 3  # times, for another order of the tiles or the channels to be named
_OTHER_COLOUR = 8
_COLOURS = {0: "black", 128: "grey", 255: "white"}

Tiles = Sequence[Floats]


class Aspect(Enum):
    SIZE = "size"
    PADDING = "padding"
    ORDER = "order"
    COLOURS = "colours"
    CONTENT = "content"
    RESIZING = "resizing"


@dataclass(frozen=True)
class Difference:
    aspect: Aspect
    text: str  # it goes on from "it"
    size: float = 1  # to choose the plainest example by


@dataclass(frozen=True)
class Compared:
    differences: list[Difference]
    examined: set[Aspect]  # those that no other difference has hidden
    error: float = 0


def compare_tiles(expected: Tiles, actual: Tiles, shifted: Callable[[], Tiles]) -> Compared:
    """`shifted` gives the reference's tiles for the image moved by one pixel."""
    if len(actual) != len(expected):
        text = f"cuts the image into {len(actual)} tiles, and the reference into {len(expected)}"
        return Compared([Difference(Aspect.SIZE, text)], {Aspect.SIZE})
    other_sizes = [
        Difference(Aspect.SIZE, f"resizes the image to {_size(own)}, and the reference to {_size(due)}")
        for own, due in zip(actual, expected, strict=True)
        if own.shape != due.shape
    ][:1]
    error = np.inf if other_sizes else largest_error(expected, actual)
    if error <= SAME_RESIZING:
        return Compared([], set(Aspect), error)
    if padding := _padding(expected, actual):
        return Compared([*other_sizes, padding], {Aspect.SIZE, Aspect.PADDING}, error)
    coarse = list(_in_blocks(*(np.array(list(map(_block_means, x))) for x in (expected, actual, shifted()))))
    if coarse or other_sizes:
        return Compared(other_sizes + coarse, set(Aspect) - {Aspect.RESIZING}, error)
    text = f"resizes with another filter: fine detail differs by {error:.2g} of 255 levels, RMS"
    return Compared([Difference(Aspect.RESIZING, text, error)], set(Aspect), error)


def largest_error(expected: Tiles, actual: Tiles) -> float:
    errors = [rms(own - due) for own, due in zip(actual, expected, strict=True)]
    return float(np.nan_to_num(np.max(errors), nan=np.inf))


def _size(tile: Floats) -> str:
    return f"{tile.shape[2]} × {tile.shape[1]}"


def _padding(expected: Tiles, actual: Tiles) -> Difference | None:
    for tiles, others, words in (
        (actual, expected, "pads with {} where the reference stretches"),
        (expected, actual, "stretches where the reference pads with {}"),
    ):
        borders = [_border(own, other) for own, other in zip(tiles, others, strict=True)]
        if count := sum(int(border.sum()) for border in borders):
            colour = np.median(np.hstack([x[:, border] for x, border in zip(tiles, borders, strict=True)]), axis=1)
            levels = np.rint(colour).astype(int).tolist()
            name = next((x for level, x in _COLOURS.items() if np.abs(colour - level).max() < 2), f"RGB {levels}")
            share = count / sum(tile[0].size for tile in tiles)
            return Difference(Aspect.PADDING, f"{words.format(name)}, in {100 * share:.2g}% of the pixels", share)
    return None


def _border(tile: Floats, other: Floats) -> np.ndarray:
    """Marks the rows and columns at a tile's edges that have one colour, which the other tile's edge has not."""
    marked = np.zeros(tile.shape[1:], bool)
    for turns in range(4):
        own, edge = np.rot90(tile, turns, (1, 2)), np.rot90(other, turns, (1, 2))[:, 0]
        colour = own[:, :1, :1]
        if np.ptp(edge, axis=1).max() > _OTHER_COLOUR < np.abs(edge - colour[:, 0]).mean():
            np.rot90(marked, turns)[np.logical_and.accumulate((own == colour).all(axis=(0, 2)))] = True
    return marked


def _block_means(tile: Floats) -> Floats:
    """[3, blocks]. Tiles of any sizes can be compared by them."""
    for axis in (1, 2):
        starts = np.arange(_BLOCKS) * tile.shape[axis] // _BLOCKS
        counts = np.maximum(np.diff(starts, append=tile.shape[axis]), 1)
        tile = np.add.reduceat(tile, starts, axis) / np.expand_dims(counts, [x for x in range(3) if x != axis])
    return tile.reshape(3, -1)


def _in_blocks(expected: Floats, actual: Floats, shifted: Floats) -> Iterator[Difference]:
    """Each is [tiles, 3, blocks]. A difference that is found is undone before the next is looked for."""
    distances = rms((actual[:, None] - expected).reshape(len(actual), len(actual), -1), axis=2)
    nearest = distances.argmin(axis=0)
    if _CLEARLY_NEARER * rms(actual[nearest] - expected) < rms(actual - expected):
        first = int(np.flatnonzero(nearest != np.arange(len(actual)))[0])
        yield Difference(
            Aspect.ORDER,
            f"has the tiles in another order: the reference's tile {first + 1} is its tile {nearest[first] + 1}",
        )
        actual = actual[nearest]
    order = min(map(list, itertools.permutations(range(3))), key=lambda x: float(rms(actual[:, x] - expected)))
    if _CLEARLY_NEARER * rms(actual[:, order] - expected) < rms(actual - expected):
        letters = "".join("RGB"[order.index(channel)] for channel in range(3))
        yield Difference(Aspect.COLOURS, f"has the colour channels swapped: its order is {letters}, and not RGB")
        actual = actual[:, order]

    moved = np.abs(shifted - expected).max(axis=1)
    is_slow = moved <= max(_SLOW, float(np.quantile(moved, 0.25)))
    due, own = (each.swapaxes(0, 1)[:, is_slow] for each in (expected, actual))
    if (error := float(rms(own - due))) <= (limit := SAME_PICTURE + float(rms(moved[is_slow]))):
        return
    lines = np.array(
        [np.linalg.lstsq(np.c_[x, np.ones_like(x)], np.nan_to_num(y))[0] for x, y in zip(due, own, strict=True)]
    )
    if rms(own - due * lines[:, :1] - lines[:, 1:]) <= limit * np.abs(lines[:, 0]).min():
        black, white = (np.rint(x).astype(int).tolist() for x in (lines[:, 1], lines @ [255, 1]))
        text = f"normalizes with another mean or standard deviation: black becomes RGB {black}, and white {white}"
        yield Difference(Aspect.COLOURS, text, error)
    else:
        text = (
            f"gives the tower another picture, such as a cropped or a turned one: it is {error:.2g} of 255 levels off"
        )
        yield Difference(Aspect.CONTENT, text, error)
