"""A prompt with images, and what an engine makes of it at each step."""

from dataclasses import dataclass, field
from typing import Any

from harness.core.inputs import Message
from harness.golden.golden import Golden
from harness.golden.parts import Part
from harness.golden.sketch import Floats
from harness.images.drawing import Picture

VISION = "vision_config"  # the key of a config that has a tower for images
PATCH = -1  # among ids: a position that takes one of the tower's embeddings


@dataclass(frozen=True, kw_only=True)
class ImagePrompt:
    name: str  # as it stands in a sentence
    messages: list[Message]  # with a part {"type": "image"} for each of the images
    options: dict[str, Any] = field(default_factory=dict)  # the other keys of its request
    images: list[Picture]
    pieces: list[str]  # the text that the reference's template writes before, between and after the images
    adds_special_tokens: bool  # the template has written no BOS token
    target: list[int]  # the answer that is forced
    is_run: bool = False  # through the tower and the decoder too, and not only as far as its pixels
    is_served: bool = False
    needs_no_resizing: bool = False  # so only a server, which does not show its pixels, is given it


@dataclass(frozen=True, kw_only=True)
class Seen:
    """What an engine made of a prompt. A tile is what the tower takes at once: an image, or a part of one."""

    ids: list[int]
    tiles: list[Floats]  # each [3, height, width], normalized, in float16
    # Of a prompt that is run. A tile that `tiles_to_encode` leaves out has the embeddings of another of its shape.
    embeddings: list[Floats] = field(default_factory=list)
    markers: dict[int, Floats] = field(default_factory=dict)  # the tokens that the tower's file embeds itself, by id
    logits: Floats | None = None  # for the target
    approximates_gelu: bool = False  # the engine has only the GELU of tanh, also for the exact one


def tiles_to_encode(tiles: list[Floats]) -> list[int]:
    """For each tile, the one whose embeddings it gets: itself, or the first of its shape.

    A tile costs seconds, and one image can have 17. The tower treats them all alike.
    """
    shapes = [tile.shape for tile in tiles]
    return [*(shapes.index(shape) for shape in shapes[:-1]), len(tiles) - 1]


def has_a_tower(golden: Golden) -> bool:
    return bool(golden.declared.config.get(VISION) or golden.declared.written.get(VISION))


# Its images would make a golden large, and each link is judged with the reference anyway.
IMAGE_PROMPTS = Part[list[ImagePrompt]](
    "images",
    list[ImagePrompt],
    applies=lambda golden, _: has_a_tower(golden) and not golden.is_seeded,
    takes_weights=False,
    in_file=False,
)
