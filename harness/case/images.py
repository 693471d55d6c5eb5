"""A case's prompts with images. Each image is read here once, so that a bad one is a usage error."""

from collections.abc import Sequence
from pathlib import Path

from harness.case.prompts import BUILT_IN, PromptRow
from harness.core.inputs import Conversation, Prompt, about_images, images_in, with_images
from harness.images.files import image_files, read_image
from harness.support.errors import HarnessError


def apart_from_texts(
    prompts: Sequence[Prompt], rows: Sequence[PromptRow], folder: Path
) -> tuple[list[Conversation], list[Prompt], list[PromptRow]]:
    """Those with images, and the other prompts with their rows. An image's path is relative to the folder."""
    if any(row.expected is not None and images_in(row.prompt) for row in rows):
        raise HarnessError("A prompt with an image has `expected`, which would not be used. Remove it.")
    pictured = [_located(x, folder) for x in prompts if isinstance(x, Conversation) and images_in(x)]
    texts = [prompt for prompt in prompts if not images_in(prompt)]
    return pictured, texts or list(BUILT_IN), [row for row in rows if not images_in(row.prompt)]


def asked_about(paths: Sequence[Path]) -> list[Conversation]:
    """A prompt for each of these files, and for each image in these folders."""
    return [_located(about_images([str(file)]), Path()) for path in paths for file in image_files(path)]


def _located(conversation: Conversation, folder: Path) -> Conversation:
    sources = [x if x.startswith("data:") else str((folder / x).absolute()) for x in images_in(conversation)]
    for source in sources:
        read_image(source)
    return with_images(conversation, sources)
