"""The first two links, the tokens' layout and the pixels, against the reference's processor. It takes torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from harness.checks.images.numbers import log_probabilities
from harness.checks.images.probes import LAYOUT, OF_PIXELS, Judgement, fault, gap
from harness.core.finding import Finding, Verdict, note
from harness.core.step import Context
from harness.golden.golden import Golden
from harness.golden.noise import rms
from harness.golden.sketch import Floats, kl_divergence
from harness.images.drawing import Picture
from harness.images.files import as_data_url
from harness.images.layout import other_layout, without_sizes
from harness.images.pixels import SAME_RESIZING, Aspect, Compared, compare_tiles
from harness.images.plain_filters import PLAIN_FILTERS, plain_resize
from harness.images.prompts import IMAGE_PROMPTS, ImagePrompt, Seen
from harness.reference.model import load_reference
from harness.reference.vision.model import VisionModel
from harness.reference.vision.processor import ImageProcessor, Processor
from harness.report.exhibits import Pixels

_FILTERS = {"nearest-neighbour": 0, "Lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4}  # by Pillow's numbers
_CLEAR_GAIN = 5  # times nearer to the engine, for a filter to be named
_SHOWN_SIDE = 256
_MAGNIFIED = 4


@dataclass(frozen=True)
class Pair:
    """The tiles of the reference and of the engine for the same images, in levels."""

    name: str
    images: Sequence[Picture]
    expected: Sequence[Floats]
    actual: Sequence[Floats]
    compared: Compared


def judge_processing(context: Context, golden: Golden, answers: Mapping[int, Seen]) -> Judgement:
    processor, prompts = Processor(context.reference_path), golden.part(IMAGE_PROMPTS) or []
    pairs, layouts, different = [], [], []
    for number, seen in answers.items():
        context.progress("comparing pixels")
        prompt = prompts[number]
        ids, tiles = processor.process(processor.joined(prompt.pieces), prompt.images)
        pairs.append(pair := paired(processor, prompt.name, prompt.images, tiles, seen.tiles))
        layout = _other_layout(processor, ids, seen.ids, pair.compared)
        layouts += [f"for {prompt.name} it {layout}"] if layout else []
        different += [(len(ids), number)] if layout or pair.compared.differences else []
    findings = [fault(LAYOUT, layouts[0], verdict=Verdict.MISMATCH) if layouts else Finding(LAYOUT.name, Verdict.PASS)]
    judged = judge_pixels(processor, pairs)
    if different:
        number = min(different)[1]
        model = VisionModel(load_reference(context, golden.facts).model, processor)
        findings.append(_cost(model, prompts[number], answers[number]))
    return replace(judged, findings=[*findings, *judged.findings])


def paired(
    processor: ImageProcessor,
    name: str,
    images: Sequence[Picture],
    expected: Sequence[Floats],
    actual: Sequence[Floats],
) -> Pair:
    def shifted() -> list[Floats]:
        moved = [np.pad(image, ((1, 0), (1, 0), (0, 0)), "edge")[:-1, :-1] for image in images]
        return processor.in_levels(processor.tiles(moved))

    expected, actual = processor.in_levels(expected), processor.in_levels(actual)
    return Pair(name, images, expected, actual, compare_tiles(expected, actual, shifted))


def judge_pixels(processor: ImageProcessor, pairs: Sequence[Pair]) -> Judgement:
    findings, shown = [], {}
    for aspect, probe in OF_PIXELS.items():
        found = [(x, pair) for pair in pairs for x in pair.compared.differences if x.aspect is aspect]
        if found:
            difference, pair = max(found, key=lambda each: each[0].size)
            more = _nearest_filter(processor, pair) if aspect is Aspect.RESIZING else ""
            findings.append(fault(probe, f"for {pair.name} it {difference.text}{more}"))
            shown[pair.name] = pair
        elif not any(aspect in pair.compared.examined for pair in pairs):
            findings.append(
                gap(
                    probe,
                    "another difference in the preprocessing hides it in every image",
                    "Correct that difference first.",
                )
            )
        elif aspect is Aspect.RESIZING:
            error = max(pair.compared.error for pair in pairs if aspect in pair.compared.examined)
            findings.append(Finding(probe.name, Verdict.PASS, used=error / SAME_RESIZING))
        else:
            findings.append(Finding(probe.name, Verdict.PASS))
    return Judgement(findings, list(map(_exhibit, shown.values() or pairs[:1])))


def _other_layout(processor: Processor, expected: list[int], actual: list[int], pixels: Compared) -> str:
    """An image of another size has another number of tokens, which is no second fault."""
    if any(difference.aspect is Aspect.SIZE for difference in pixels.differences):
        return other_layout(
            without_sizes(expected), without_sizes(actual), processor.tokenizer.decode
        ) and other_layout(expected, actual, processor.tokenizer.decode)
    return other_layout(expected, actual, processor.tokenizer.decode)


def _nearest_filter(processor: ImageProcessor, pair: Pair) -> str:
    """Has the reference's processor resize by each filter, and names the one that explains most of the difference."""
    resize = Image.Image.resize
    filters: dict[str, Callable[..., Any]] = {name: partial(resize, resample=x) for name, x in _FILTERS.items()}
    filters |= {name: partial(plain_resize, *how) for name, how in PLAIN_FILTERS.items()}

    def error(tiles: Sequence[Floats]) -> float:
        """The median, as an overview of the whole image may be resized twice."""
        return float(np.median([rms(own - due) for own, due in zip(pair.actual, tiles, strict=True)]))

    def error_with(name: str) -> float:
        with mock.patch.object(Image.Image, "resize", lambda image, size, *_, **__: filters[name](image, size)):
            return error(processor.in_levels(processor.tiles(pair.images)))

    least, nearest = min((error_with(name), name) for name in filters)
    own = next((name for name, x in _FILTERS.items() if x == getattr(processor.own, "resample", None)), "not known")
    if least > max(SAME_RESIZING, error(pair.expected) / _CLEAR_GAIN):
        return f". The reference's filter is {own}"
    return f". The reference's filter is {own}, and this one is {nearest}"


def _cost(model: VisionModel, prompt: ImagePrompt, seen: Seen) -> Finding:
    """The reference on the engine's tokens and pixels, against the reference on its own."""
    ids, tiles = model.processor.process(model.processor.joined(prompt.pieces), prompt.images)
    expected = model.whole(ids, prompt.target, tiles)
    try:
        actual = model.whole(seen.ids, prompt.target, seen.tiles)
    except (ValueError, RuntimeError) as error:
        return note(f"The reference cannot take the engine's tokens and pixels, so their cost is not known: {error}")
    return cost_of(expected, actual, f"On {prompt.name}, the differences in its tokens and pixels")


def cost_of(expected: Floats, actual: Floats, subject: str) -> Finding:
    was, now = map(log_probabilities, (expected, actual))
    said = f"{subject} move the reference's answer by a mean KL of {kl_divergence(was, now).mean():.2g} nats."
    return note(said, explains_a_failure=True)


def _exhibit(pair: Pair) -> Pixels:
    """The tile that differs most."""
    small = [(_small(due, due), _small(own, due)) for due, own in zip(pair.expected, pair.actual, strict=False)]
    number = max(range(len(small)), key=lambda n: float(np.abs(small[n][0] - small[n][1]).mean()))
    expected, actual = small[number]
    pictures = (expected, actual, _MAGNIFIED * np.abs(actual - expected))
    urls = [as_data_url(np.clip(each, 0, 255).round().astype(np.uint8)) for each in pictures]
    name = f"{pair.name}, tile {number + 1} of {len(pair.expected)}" if len(pair.expected) > 1 else pair.name
    return Pixels(name=name, expected=urls[0], actual=urls[1], difference=urls[2], magnified=_MAGNIFIED)


def _small(tile: Floats, like: Floats) -> Floats:
    """[height, width, 3]. Pixels are picked and not mixed, so that fine differences stay."""
    step = max(1, max(like.shape) / _SHOWN_SIDE)
    rows, columns = (
        (np.arange(0, due, step) * own / due).astype(int)
        for own, due in zip(tile.shape[1:], like.shape[1:], strict=True)
    )
    return np.nan_to_num(tile[:, rows][:, :, columns].transpose(1, 2, 0))
