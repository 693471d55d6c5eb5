"""Reads and writes image files. Pillow comes with the extra `vision`."""

import base64
import importlib.util
import io
from pathlib import Path

import numpy as np

from harness.core.inputs import image_bytes
from harness.images.drawing import Picture
from harness.support.errors import HarnessError
from harness.support.spelling import extra_command

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
MOST_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP")


def lacks_pillow() -> str:
    return "" if importlib.util.find_spec("PIL") else f"images take Pillow. Run: {extra_command('vision')}"


def image_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := sorted(x for x in path.iterdir() if x.suffix.lower() in SUFFIXES and not x.name.startswith("."))):
        raise HarnessError(f"{path} has no images: {', '.join(SUFFIXES)}.")
    return files


def read_image(source: str) -> Picture:
    """Takes a path or a data URL, and reads it as transformers does: turned by its EXIF tag, and converted to RGB."""
    name = "An image in a data URL" if source.startswith("data:") else source
    if lacking := lacks_pillow():
        raise HarnessError(f"{name} cannot be read: {lacking}")
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = f"{name} has more than {MOST_PIXELS:,} pixels. Scale it down."
    try:
        with Image.open(io.BytesIO(image_bytes(source)), formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise HarnessError(too_large)
            return np.array(ImageOps.exif_transpose(image).convert("RGB"))
    except FileNotFoundError:
        raise HarnessError(f"There is no image {name}.") from None
    except Image.DecompressionBombError:
        raise HarnessError(too_large) from None
    except UnidentifiedImageError:
        raise HarnessError(f"{name} is not a PNG, JPEG or WebP image. Convert it to one of those.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise HarnessError(f"{name} is damaged, or cannot be read: {error}.") from error


def as_data_url(picture: Picture) -> str:
    from PIL import Image

    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
