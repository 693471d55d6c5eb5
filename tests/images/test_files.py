"""The user's images are read as transformers reads them, and a bad one is a usage error."""

import json

import numpy as np
import pytest
from PIL import Image

from harness.core.inputs import images_in
from harness.images.drawing import drawn
from harness.images.files import as_data_url, read_image
from harness.support.errors import HarnessError
from tests.helpers import make_case

PICTURE = Image.fromarray(drawn("test", 40, 24))


def inputs_of(**inputs):
    return make_case(
        "x", {"reference": {"model": "a/b"}, "inputs": inputs, "variants": {"x": {"backend": "transformers"}}}
    ).inputs


def asking_about(url, **row):
    return json.dumps(
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]} | row
    )


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGBA"), ("a.png", "P"), ("a.png", "I;16"), ("a.jpg", "L"), ("a.jpg", "CMYK"), ("a.webp", "RGB")],
)
def test_a_file_is_read_as_the_reference_reads_it(tmp_path, name, mode):
    from transformers.image_utils import load_image

    turned = Image.Exif()
    turned[0x0112] = 6
    (PICTURE.convert("L") if mode == "I;16" else PICTURE).convert(mode).save(file := tmp_path / name, exif=turned)
    assert read_image(str(file)).shape == (40, 24, 3)
    assert np.array_equal(read_image(str(file)), np.array(load_image(str(file))))


def test_a_bad_file_is_named(tmp_path):
    PICTURE.save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:200])
    (tmp_path / "text.jpg").write_text("<html>")
    Image.new("1", (8000, 8000)).save(tmp_path / "large.png")
    errors = {
        "cut.png": "is damaged",
        "text.jpg": "is not a PNG",
        "large.png": "more than 50,000,000",
        "no.png": "no image",
    }
    for name, words in errors.items():
        with pytest.raises(HarnessError, match=words):
            inputs_of(images=str(tmp_path / name))


def test_a_prompt_file_has_images_beside_texts_and_their_content_decides_the_golden(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    (file := tmp_path / "prompts.jsonl").write_text(
        f'"Hello"\n{asking_about("a.png")}\n{asking_about(as_data_url(np.array(PICTURE)))}'
    )
    before = inputs_of(file=str(file))
    assert (before.prompts, images_in(before.image_prompts[0])) == (["Hello"], [str(tmp_path / "a.png")])
    digest = before.digest
    PICTURE.rotate(180).save(tmp_path / "a.png")
    assert inputs_of(file=str(file)).digest != digest
    for line, words in (
        (asking_about("https://example.org/a.png"), "downloads no images"),
        (asking_about("a.png", expected="x"), "would not be used"),
    ):
        file.write_text(line)
        with pytest.raises(HarnessError, match=words):
            inputs_of(file=str(file))
