"""Judges a server's answers to images, by its count of tokens and its log-probabilities. It takes torch.

A server shows neither pixels nor embeddings. An image that needs no resizing tests the tower and the decoder, and a
difference that only the other images show then lies in the pixels.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.checks.images.numbers import ReferenceRuns, log_probabilities
from harness.checks.images.probes import LAYOUT, PIXELS, RUINED_ANSWER, TOWER, Roundings, fault, gap
from harness.checks.images.served import ServedAnswer
from harness.compare.logits import times
from harness.core.finding import Finding, Probe, Verdict
from harness.core.step import Context
from harness.golden.golden import Golden
from harness.golden.noise import rms
from harness.golden.sketch import Floats
from harness.images.layout import other_layout
from harness.images.pixels import SAME_RESIZING
from harness.images.prompts import IMAGE_PROMPTS, ImagePrompt
from harness.instances.server.answers import Token
from harness.reference.vision.model import VisionModel
from harness.reference.vision.processor import Processor

MULTIPLE = 3  # of the noise of 8 bits and of another library's resizing
_FEWEST_VALUES = 8
_FILES = "Check the files that it serves on their engine, which shows each link."


@dataclass(frozen=True)
class _Scored:
    """One answer: the server's own tokens before it, and the log-probabilities that it listed."""

    prompt: ImagePrompt
    ids: list[int]
    tiles: list[Floats]
    target: list[int]
    listed: dict[tuple[int, int], float]  # by step and id

    def under(self, model: VisionModel, tiles: Sequence[Floats]) -> Floats:
        return log_probabilities(model.whole(self.ids, self.target, tiles))[tuple(zip(*self.listed, strict=True))]


def judge_served(
    context: Context, golden: Golden, answers: Mapping[int, ServedAnswer], roundings: Roundings
) -> Iterator[Finding]:
    runs, prompts = ReferenceRuns(context, golden), golden.part(IMAGE_PROMPTS) or []
    processor, layouts, scored = runs.processor, [], []
    known = _ids_by_text(processor)
    for prompt, answer in ((prompts[number], answer) for number, answer in answers.items()):
        expected, tiles = processor.process(processor.joined(prompt.pieces), prompt.images)
        ids = processor.process(processor.joined(answer.pieces), prompt.images)[0] if answer.pieces else expected
        if answer.prompt_tokens not in (None, len(ids)):
            counts = f"{answer.prompt_tokens:,} tokens where the reference gives {len(expected):,}"
            layouts.append(f"for {prompt.name} it gives the model {counts}")
            continue
        if layout := other_layout(expected, ids, processor.tokenizer.decode):
            layouts.append(f"for {prompt.name} it {layout}")
        scored.append(_Scored(prompt, ids, tiles, *_listed(answer, known)))
    if layouts:
        yield fault(LAYOUT, layouts[0], verdict=Verdict.MISMATCH)
    elif any(answer.prompt_tokens is None for answer in answers.values()):
        yield gap(LAYOUT, "the server does not count a prompt's tokens", _FILES)
    else:
        yield Finding(LAYOUT.name, Verdict.PASS)
    yield from _numbers(runs, [x for x in scored if len(x.listed) >= _FEWEST_VALUES], roundings, of=len(answers))


def _numbers(runs: ReferenceRuns, scored: Sequence[_Scored], roundings: Roundings, *, of: int) -> Iterator[Finding]:
    unknown = "it lists too few log-probabilities, or its tokens for an image are not known"
    if not (plain := next((n for n, x in enumerate(scored, 1) if x.prompt.needs_no_resizing), 0)):
        yield from (gap(probe, unknown, _FILES) for probe in (TOWER, PIXELS))
        return
    plain -= 1
    with runs.exact(roundings) as model:
        expected = [each.under(model, each.tiles) for each in scored]
        control = scored[plain].under(model, [tile[::-1] for tile in scored[plain].tiles])
    with runs.noisy(roundings) as model:
        noisy = [each.under(model, _resized_otherwise(runs.processor, each.tiles)) for each in scored]
    limits = [MULTIPLE * float(rms(own - due)) for own, due in zip(noisy, expected, strict=True)]
    errors = [float(rms(np.array(list(x.listed.values())) - due)) for x, due in zip(scored, expected, strict=True)]

    def judged(probe: Probe[None], number: int, cause: str) -> Finding:
        used = float(np.nan_to_num(errors[number] / limits[number], nan=np.inf))
        if used <= 1:
            return Finding(probe.name, Verdict.PASS, f"off by {errors[number]:.2g} nats", used=used)
        size = f"off by {errors[number]:.2g} nats, which is {times(used)} what rounding explains"
        reason = f"for {scored[number].prompt.name} its log-probabilities are {size}. {cause}"
        is_ruined = probe is TOWER and errors[number] > RUINED_ANSWER
        return fault(probe, reason, verdict=Verdict.DEGENERATE if is_ruined else Verdict.DRIFT, used=used)

    tower = judged(TOWER, plain, "The fault lies in its colours, its vision tower or its decoder")
    if not tower.verdict.is_fault and rms(control - expected[plain]) <= limits[plain]:
        tower = gap(TOWER, f"its limit of {limits[plain]:.2g} nats would pass swapped colour channels", _FILES)
    yield tower
    cause = "They are right for an image that needs no resizing, so it resizes or pads differently"
    others = [judged(PIXELS, number, cause) for number in range(len(scored)) if number != plain]
    if tower.verdict is not Verdict.PASS:
        yield gap(PIXELS, "they can be judged only once the vision tower passes", _FILES)
    elif len(scored) < of and not any(finding.verdict.is_fault for finding in others):
        yield gap(PIXELS, unknown, _FILES)
    else:
        yield max(others, key=lambda finding: finding.used or 0)


def _resized_otherwise(processor: Processor, tiles: Sequence[Floats]) -> list[Floats]:
    """The tiles, moved by as much as a correct library may move them."""
    spread, noise = processor.scale[1][:, None, None], np.random.default_rng(0)
    return [tile + SAME_RESIZING * noise.standard_normal(tile.shape) / spread for tile in tiles]


def _ids_by_text(processor: Processor) -> dict[Token, int]:
    """Each id under itself, and under its text where no other token has that."""
    tokenizer, ids = processor.tokenizer, sorted(processor.tokenizer.get_vocab().values())
    lead = tokenizer.encode("a", add_special_tokens=False)  # or a token would lose the space that it starts with
    texts = [text.removeprefix(tokenizer.decode(lead)) for text in tokenizer.batch_decode([[*lead, x] for x in ids])]
    counts = Counter(texts)
    return {token: token for token in ids} | {text: x for text, x in zip(texts, ids, strict=True) if counts[text] == 1}


def _listed(answer: ServedAnswer, known: Mapping[Token, int]) -> tuple[list[int], dict[tuple[int, int], float]]:
    """The answer up to its first token that is not known, and all that the server listed along it."""
    steps = list(itertools.takewhile(lambda step: step.token in known, answer.steps))
    rows = [step.top | {step.token: step.logprob} for step in steps]
    listed = {(n, known[token]): value for n, row in enumerate(rows) for token, value in row.items() if token in known}
    return [known[step.token] for step in steps], listed
