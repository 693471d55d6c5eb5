"""The prompts with images that a model is given: the built-in ones, and the user's."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.failures import describe_error
from harness.core.inputs import Conversation, Inputs, Message, about_images, images_in
from harness.images.drawing import Picture, drawn, gradients
from harness.images.files import read_image
from harness.images.prompts import ImagePrompt
from harness.reference.vision.processor import IMAGE_PART, Processor
from harness.support.errors import HarnessError

# A strip makes the fewest tiles. The others are square, upright, wide, too small, and too large for most processors.
# The square's side rounds up to whole patches by any rule, so that it shows the filter where other sizes differ.
STRIP = (1000, 200)
SIZES = (STRIP, (666, 666), (333, 517), (1920, 1080), (60, 44), (2600, 1500))
_TWO_IMAGES = ((500, 120), (90, 370))
_EARLIER_TURN = [{"role": "user", "content": "Can you see pictures?"}, {"role": "assistant", "content": "Yes."}]
_MOST_RUN = 2  # of the user's prompts. The others are followed as far as their pixels.
_ANSWER = " The image shows coloured discs and boxes on a smooth background. Some have fine stripes, and none has text."


def built_in(width: int, height: int) -> Picture:
    return drawn(f"{width}x{height}", width, height)


def image_prompts(processor: Processor, inputs: Inputs) -> list[ImagePrompt]:
    def asked(name: str, images: list[Picture], **uses: bool) -> ImagePrompt:
        return replace(_prompt(processor, name, about_images([""] * len(images)), images), **uses)  # type: ignore[arg-type]

    prompts = [asked(f"a {x[0]} × {x[1]} image", [built_in(*x)], is_served=x == STRIP) for x in SIZES]
    prompts.append(asked("a prompt with two images", [built_in(*x) for x in _TWO_IMAGES], is_run=True))
    prompts.append(
        asked("an image that needs no resizing", [_unresized(processor)], is_served=True, needs_no_resizing=True)
    )
    later = Conversation([*_EARLIER_TURN, *about_images([""]).messages])
    with contextlib.suppress(HarnessError):  # some templates take an image only in the first turn
        prompts.append(
            replace(_prompt(processor, "an image in a later turn", later, [built_in(*STRIP)]), is_served=True)
        )
    for number, conversation in enumerate(inputs.image_prompts, 1):
        first, *others = sources = images_in(conversation)
        name = f"your prompt {number} with images" if others or first.startswith("data:") else Path(first).name
        own = _prompt(processor, name, conversation, list(map(read_image, sources)))
        try:
            processor.tiles(own.images)
        except ValueError as error:
            raise HarnessError(f"The reference's processor refuses {name}. {describe_error(error)}") from error
        prompts.append(replace(own, is_run=number <= _MOST_RUN, is_served=number <= _MOST_RUN))
    return prompts


def _unresized(processor: Processor) -> Picture:
    """It has the size of one tile, or of a row of them for a processor that would scale one tile up."""
    _, height, width = processor.tiles([built_in(*STRIP)])[0].shape
    return min((gradients(count * width, height) for count in (1, 4)), key=lambda x: len(processor.tiles([x])))


def _prompt(processor: Processor, name: str, conversation: Conversation, images: list[Picture]) -> ImagePrompt:
    messages = list(map(_with_placeholders, conversation.messages))
    try:
        text = processor.written(messages, conversation.options)
    except Exception as error:
        raise HarnessError(f"The chat template refuses {name}. {describe_error(error)}") from error
    if len(pieces := processor.pieces(text)) != len(images) + 1:
        raise HarnessError(f"The chat template writes {len(pieces) - 1} images for {name}, which has {len(images)}.")
    return ImagePrompt(
        name=name,
        messages=messages,
        options=conversation.options,
        images=images,
        pieces=pieces,
        adds_special_tokens=processor.adds_special_tokens(text),
        target=processor.tokenizer.encode(_ANSWER, add_special_tokens=False),
    )


def _with_placeholders(message: Message) -> Message:
    parts: Sequence[Any] = message["content"] if isinstance(message.get("content"), list) else ()
    return message | {"content": [IMAGE_PART if x["type"] == "image_url" else x for x in parts]} if parts else message
