"""The probes of images. Each kind of fault has its own, so that declaring one excuses no other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness.core.check import Evidence
from harness.core.finding import FaultKind, Finding, Probe, Verdict, not_examined
from harness.core.roundings import Rounding
from harness.images.pixels import Aspect
from harness.images.prompts import IMAGE_PROMPTS
from harness.report.exhibits import Pixels
from harness.support.messages import SETTING, Message, Phrase

IMAGES = Probe[Any](IMAGE_PROMPTS.name, "the vision tower", is_a_feature=True)  # the one that asks
LAYOUT = Probe[None]("image-layout", "the tokens around an image")
_TITLES = {
    Aspect.SIZE: "the size that an image is given",
    Aspect.PADDING: "the padding of an image",
    Aspect.ORDER: "the order of an image's tiles",
    Aspect.COLOURS: "the colours of an image",
    Aspect.CONTENT: "the content of an image",
    Aspect.RESIZING: "the filter that resizes an image",
}
OF_PIXELS = {aspect: Probe[None](f"image-{aspect.value}", title) for aspect, title in _TITLES.items()}
PIXELS = Probe[None]("image-pixels", "the pixels that a server makes of an image")
TOWER = Probe[None]("image-tower", "the embeddings of an image")
DECODER = Probe[None]("image-decoder", "the answer to an image")

# Past these a link is `degenerate`, so that a known drift does not excuse a ruined model.
RUINED_EMBEDDINGS = 0.5  # of their size
RUINED_ANSWER = 1.0  # nats

GAP = "vision-tower"
ONLY_TEXT = Message("If you send only text, switch images off with ", SETTING["skip"], " images.")


@dataclass(frozen=True)
class HeldTower:
    """Whether an artifact's files take images, and what its tower's own file shows."""

    is_held: bool
    findings: Sequence[Finding] = ()
    is_asked_for: bool = False  # the user has given images, a file for the tower, or a known fault of it


@dataclass(frozen=True)
class Judgement:
    """What the reference has shown of the answers to prompts with images."""

    findings: Sequence[Finding]
    pixels: Sequence[Pixels] = ()


@dataclass(frozen=True, kw_only=True)
class Roundings:
    """How the reference comes to stand for one part of a cell: its tower, or its decoder."""

    stored: Sequence[Rounding] = ()  # gives it the same weights
    computing: Sequence[Rounding] = ()  # in place of those, adds the noise of the kernels. None for float32.


def fault(probe: Probe[Any], reason: str, *, verdict: Verdict = Verdict.DRIFT, used: float | None = None) -> Finding:
    return Finding(probe.name, verdict, reason, kind=FaultKind.IMAGES, used=used)


def gap(probe: Probe[Any], reason: Phrase, advice: Phrase = "Correct the cause given above.") -> Finding:
    name = GAP if probe is IMAGES else probe.name
    return not_examined(probe.name, reason, advice=Message(advice, " ", ONLY_TEXT), gap=name)


def is_switched_off(evidence: Evidence) -> bool:
    return IMAGES.name in evidence.skip
