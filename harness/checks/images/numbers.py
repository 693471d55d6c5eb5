"""The last two links: the tower on the engine's pixels, and the decoder on its embeddings. It takes torch."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from unittest import mock

import numpy as np
import torch

from harness.checks.images.probes import DECODER, RUINED_ANSWER, RUINED_EMBEDDINGS, TOWER, Roundings, fault, gap
from harness.compare.limit import EXACT, Multiples
from harness.compare.logits import times
from harness.core.finding import Finding, Probe, Verdict
from harness.core.roundings import Rounding
from harness.core.step import Context
from harness.core.worker import memory
from harness.golden.golden import Golden
from harness.golden.noise import rms
from harness.golden.sketch import Floats, top_ids
from harness.images.prompts import IMAGE_PROMPTS, PATCH, ImagePrompt, Seen, tiles_to_encode
from harness.reference.activations import float32_jitter
from harness.reference.model import load_reference
from harness.reference.rounded import applied, dtype_for
from harness.reference.vision.model import VisionModel
from harness.reference.vision.processor import Processor

# The noise is that of one run on a few tiles or positions, so it is known less well than a golden's.
ROUNDED = Multiples(3, 5, 0)
_CLEAR_GAIN = 5  # times nearer to the engine, for another activation to be named
_GELUS: dict[str, Callable[[Any], Any]] = {
    "the GELU of tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "the exact GELU": torch.nn.functional.gelu,
    "quick GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": torch.nn.functional.silu,
}
_BY_TANH = next(iter(_GELUS))
_CORNERS = "interpolation_align_corners"


class ReferenceRuns:
    """Runs the reference with some roundings. Those spoil its weights, so it is loaded anew for each."""

    def __init__(self, context: Context, golden: Golden) -> None:
        self._context, self._facts = context, golden.facts

    @cached_property
    def processor(self) -> Processor:
        return Processor(self._context.reference_path)

    @contextlib.contextmanager
    def exact(self, roundings: Roundings) -> Iterator[VisionModel]:
        with self._rounded(roundings.stored) as model:
            yield model

    @contextlib.contextmanager
    def noisy(self, roundings: Roundings) -> Iterator[VisionModel]:
        with self._rounded(roundings.computing or roundings.stored) as model, contextlib.ExitStack() as stack:
            if not roundings.computing:
                stack.enter_context(float32_jitter(model.model))
            yield model

    @contextlib.contextmanager
    def _rounded(self, roundings: Sequence[Rounding]) -> Iterator[VisionModel]:
        memory.release()
        self._context.progress("loading the reference")
        model = load_reference(self._context, self._facts, dtype_for(roundings[0]) if roundings else "float32").model
        with contextlib.ExitStack() as stack:
            for rounding in roundings:
                stack.enter_context(applied(rounding, model))
            for module in (
                x for stack_of in model.modules() if isinstance(stack_of, torch.nn.ModuleList) for x in stack_of
            ):
                module.register_forward_pre_hook(lambda *_: self._context.progress(""))
            yield (own := VisionModel(model, self.processor))
        own.model = None  # its caller may still hold it


class _WithActivation(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Computes each GELU as another function."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._function = _GELUS[name]

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_a_gelu = getattr(function, "__name__", "") == "gelu"
        return self._function(args[0]) if is_a_gelu else function(*args, **kwargs or {})


def judge_numbers(
    context: Context, golden: Golden, answers: Mapping[int, Seen], tower: Roundings | None, decoder: Roundings | None
) -> list[Finding]:
    runs, prompts = ReferenceRuns(context, golden), golden.part(IMAGE_PROMPTS) or []
    asked = [(prompts[number], seen) for number, seen in answers.items()]
    wrong_weights = "the weights have to be right first", "Correct the weights."
    return [
        _tower(runs, [seen for _, seen in asked], tower) if tower else gap(TOWER, *wrong_weights),
        _decoder(runs, asked, decoder) if decoder else gap(DECODER, *wrong_weights),
    ]


@dataclass(frozen=True)
class _Errors:
    """One for each position."""

    own: Floats
    noise: Floats
    is_exact: bool

    @property
    def used(self) -> float:
        multiples = EXACT if self.is_exact else ROUNDED
        shares = (
            rms(self.own) / rms(self.noise) / multiples.rms,
            self.own.max() / self.noise.max() / multiples.position,
        )
        return float(np.nan_to_num(np.max(shares), nan=np.inf, posinf=np.inf))

    def finding(self, probe: Probe[None], subject: str, size: str, ruined: float) -> Finding:
        if self.used <= 1:
            return Finding(probe.name, Verdict.PASS, f"off by {size}", used=self.used)
        if not np.isfinite(self.own).all():
            return fault(probe, f"{subject} are not finite", verdict=Verdict.DEGENERATE)
        reason = f"{subject} are off by {size}, which is {times(self.used)} what rounding explains"
        return fault(
            probe, reason, verdict=Verdict.DEGENERATE if rms(self.own) > ruined else Verdict.DRIFT, used=self.used
        )


def _tower(runs: ReferenceRuns, answers: Sequence[Seen], roundings: Roundings) -> Finding:
    encoded = [
        (seen.tiles[n], seen.embeddings[n]) for seen in answers for n in sorted(set(tiles_to_encode(seen.tiles)))
    ]
    markers = {token: row for seen in answers for token, row in seen.markers.items()}
    actual = [*(rows for _, rows in encoded), *(row[None] for row in markers.values())]

    def embeddings(model: VisionModel) -> list[Floats]:
        return [*(model.embed(tile) for tile, _ in encoded), *map(model.token_embedding, markers)]

    with runs.noisy(roundings) as model:
        noisy = embeddings(model)
    with runs.exact(roundings) as model:
        expected = embeddings(model)
        for own, due in zip(actual, expected, strict=True):
            if own.shape != due.shape:
                shapes = f"the shape {list(own.shape)}, and the reference's {list(due.shape)}"
                return fault(TOWER, f"the embeddings of a tile have {shapes}", verdict=Verdict.MISMATCH)
        errors = _Errors(_relative(actual, expected), _relative(noisy, expected), not roundings.computing)
        approximates = any(seen.approximates_gelu for seen in answers)
        if errors.used > 1 and approximates:
            with _WithActivation(_BY_TANH):
                errors = min(errors, replace(errors, own=_relative(actual, embeddings(model))), key=lambda x: x.used)
        cause = _cause(model, *encoded[0], errors, approximates) if errors.used > 1 else ""
    size = f"{rms(errors.own):.2g} of their size"
    finding = errors.finding(TOWER, "on its own pixels, the vision tower's embeddings", size, RUINED_EMBEDDINGS)
    return replace(finding, reason=f"{finding.reason}{cause}")


def _cause(model: VisionModel, tile: Floats, actual: Floats, errors: _Errors, approximates_gelu: bool) -> str:
    """Plants each known fault in the reference, and names one with which that gives the first tile's embeddings."""
    for name, changes in _hypotheses(model, approximates_gelu):
        with contextlib.ExitStack() as stack:
            for change in changes:
                stack.enter_context(change)
            other = replace(errors, own=_relative([actual], [model.embed(tile)]))
        if other.used <= 1 and _CLEAR_GAIN * rms(other.own) < rms(errors.own[: len(actual)]):
            return f". It {name}: with that change, the reference gives its embeddings of the first tile"
    return ""


def _hypotheses(model: VisionModel, approximates_gelu: bool) -> Iterator[tuple[str, list[Any]]]:
    """Known faults of towers, each with the changes that plant it in the reference."""
    as_the_engine = [_WithActivation(_BY_TANH)] if approximates_gelu else []
    for module in (x for x in model.model.modules() if getattr(x, _CORNERS, False)):
        name = "stretches the table of position embeddings without aligning its corners"
        yield name, [*as_the_engine, mock.patch.object(module, _CORNERS, False)]
    for name in _GELUS:
        yield f"computes {name} in place of the reference's activation", [_WithActivation(name)]


def _relative(actual: Sequence[Floats], expected: Sequence[Floats]) -> Floats:
    """Each position's error, as a share of the size that its tile's embeddings have."""
    return np.concatenate([rms(own - due, axis=1) / (rms(due) or 1) for own, due in zip(actual, expected, strict=True)])


def _decoder(runs: ReferenceRuns, asked: Sequence[tuple[ImagePrompt, Seen]], roundings: Roundings) -> Finding:
    if any(seen.ids.count(PATCH) != sum(map(len, seen.embeddings)) for _, seen in asked):
        return gap(DECODER, "its embeddings do not fill the positions of its images")

    def logits(model: VisionModel) -> Floats:
        rows = [model.logits(x.ids, prompt.target, x.tiles, x.embeddings, x.markers) for prompt, x in asked]
        return np.concatenate(rows)

    try:
        with runs.exact(roundings) as model:
            expected = logits(model)
    except (ValueError, RuntimeError) as error:
        return gap(DECODER, f"the reference cannot take the engine's tokens and embeddings: {error}")
    with runs.noisy(roundings) as model:
        noisy = logits(model)
    actual = np.concatenate([seen.logits for _, seen in asked if seen.logits is not None])
    width = min(expected.shape[1], actual.shape[1])
    best = top_ids(expected, width)
    own, noise, due = (np.take_along_axis(log_probabilities(x[:, :width]), best, 1) for x in (actual, noisy, expected))
    errors = _Errors(rms(own - due, axis=1), rms(noise - due, axis=1), not roundings.computing)
    return errors.finding(
        DECODER,
        "on its own embeddings of an image, the log-probabilities",
        f"{rms(errors.own):.2g} nats",
        RUINED_ANSWER,
    )


def log_probabilities(logits: Floats) -> Floats:
    return np.asarray(torch.tensor(logits).double().log_softmax(dim=1).numpy())
