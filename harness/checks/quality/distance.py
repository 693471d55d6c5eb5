"""How far a backend's distributions are from the reference's: on the prompts, or on the user's own text."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from harness.backends.client import BackendClient
from harness.checks.logits import BATCHED
from harness.checks.quality.passages import LENGTH, Passage, cut, passage_of
from harness.checks.routes import OWN_ROUTES
from harness.compare.expectation import NoExpectation
from harness.compare.quality import Quality, Unmeasured, quality_of, quality_on_prompts
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.finding import QUALITY, FaultKind, Finding, Probe, Verdict
from harness.core.instance import Instance
from harness.golden.golden import Golden
from harness.golden.parts import Part
from harness.golden.sketch import Floats
from harness.protocol import Unsupported
from harness.support.errors import HarnessError

if TYPE_CHECKING:
    from harness.reference.recorder import Recorder

ON_TEXT = Probe[list[Floats]]("text", forces_routes=False)
PASSAGES = Part[list[Passage]](
    "passages", list[Passage], wanted_by=BackendClient, applies=lambda _, inputs: bool(inputs.text), in_file=False
)
_FEWEST_TOKENS = 16


class Distance(ModelCheck):
    """It measures, and `Limits` judges."""

    probes = (QUALITY,)
    needs = (BackendClient,)
    part, needs_its_part = PASSAGES, False

    def record(self, reference: "Recorder") -> list[Passage]:
        if (facts := reference.golden.facts).task != "decoder":
            raise HarnessError("only a decoder continues a text. Give your own inputs as prompts or audio instead.")
        tokenizer = reference.recording.tokenizer
        tokens = tokenizer(reference.inputs.text, add_special_tokens=False, verbose=False).input_ids
        if len(tokens) < _FEWEST_TOKENS:
            raise HarnessError(f"The text has {len(tokens)} tokens, too few to measure on. Give some thousands.")
        if max(tokens) >= facts.width:
            raise HarnessError(f"The text has token {max(tokens):,}, and the model has {facts.width:,} outputs.")
        start = tokenizer.bos_token_id if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else None
        length = min(LENGTH, reference.recording.source.longest or LENGTH)
        inputs, recorded = cut(tokens if start is None else [start, *tokens], length, start), []
        for item, logits in reference.client.by_group(inputs):
            recorded.append(passage_of(item, logits[:, : facts.width]))
            reference.share_done(len(recorded) / len(inputs))
        return recorded

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        if passages := golden.part(PASSAGES):
            yield ON_TEXT, partial(_measure, instance[BackendClient], passages)

    def judge(self, evidence: Evidence) -> Iterator[Quality | Unmeasured | Finding]:
        golden, run = evidence.golden, evidence.run(ON_TEXT)
        if run.raised:
            yield Finding(QUALITY.name, Verdict.CRASH, run.raised, kind=FaultKind.EXCEPTION)
        elif isinstance(evidence.expectation, NoExpectation):
            yield Unmeasured(evidence.expectation.reason)
        elif why := evidence.missing.get(PASSAGES.name) or run.skipped or run.misshapen:
            yield Unmeasured(why)
        elif measured := evidence.answer(ON_TEXT):
            quality = quality_of(measured, on_text=True)
            not_finite = Finding(QUALITY.name, Verdict.DEGENERATE, "logits are not finite on the text")
            yield quality if math.isfinite(quality.kl) else not_finite
        else:
            sketches = evidence.run(OWN_ROUTES if OWN_ROUTES.name in evidence.traces[0].probes else BATCHED).sketches
            on_prompts = {name: sketch for name, sketch in sketches.items() if golden[name].group == "text"}
            yield from filter(None, [quality_on_prompts(on_prompts, golden)])


def _measure(client: BackendClient, passages: list[Passage]) -> list[Floats]:
    measured = []
    for passage in passages:
        ((_, logits),) = client.answers([passage], client.loaded.modes[0])
        if logits.ndim == 1:
            raise Unsupported("the engine gives no whole logits")
        measured.append(passage.measure(logits[:, : client.facts.width]))
    return measured
