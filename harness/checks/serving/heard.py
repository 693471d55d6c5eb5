"""What several checks of a server share: its answers, and how far they can be judged."""

from functools import cached_property
from typing import Any

import numpy as np

from harness.checks.serving import numbers
from harness.checks.serving.asking import on_target
from harness.checks.serving.texts import FIRST, REQUEST_TEXTS, chats_for, texts_in
from harness.compare.expectation import Expectation, NoExpectation
from harness.compare.routes import for_own_routes
from harness.core.check import Evidence
from harness.core.finding import Finding, Probe, SkipCause, Verdict, not_examined, skipped
from harness.golden.golden import Entry
from harness.golden.noise import rms
from harness.instances.server.answers import Answer, ChatAnswer, Description, Positions
from harness.support.messages import Phrase

# For each of the golden's texts: its ids, or their count.
TOKENS = Probe[list[list[int] | int]]("tokens", includes=("tokenizer",))
TEMPLATE = Probe[list[ChatAnswer]]("template")
GREEDY = Probe[dict[str, Answer]]("greedy", "greedy decoding", suffices=True, generates=True)  # with no penalties
PROMPTS = Probe[Positions]("prompts", "log-probabilities on the prompts", sees_every_token=True)
CHAT = Probe[Positions]("chat", "log-probabilities in a chat", sees_every_token=True)
RANDOM = Probe[Positions]("random", "random tokens", sees_every_token=True)
LONG = Probe[Positions]("long", "long inputs", sees_every_token=True, is_long=True)
FIRST_TOKENS = Probe[Positions](FIRST)
SAMPLING = Probe[dict[str, Answer]]("sampling")
STOPPING = Probe[None]("stopping", generates=True)
NUMBERS = (PROMPTS, CHAT, RANDOM, LONG)

NO_TEXTS = "the golden was recorded for no server"
NO_NUMBERS = "the server lists no log-probabilities"
OTHER_TOKENS = "the model is given other tokens"
_DATED = "it takes only conversations, and their template writes today's date, for which the golden has no numbers"
CLEARLY_LESS = 3  # with a quantized cache, the error on one token was 6 to 12 times less; with other weights, no less


class Heard:
    """A view of the evidence. Its `golden` has the served file's weights, if those are known."""

    def __init__(self, evidence: Evidence) -> None:
        said, expectation = evidence.get(Description), evidence.expectation
        assert said
        self.evidence, self.said, self.golden, self.texts = (
            evidence,
            said,
            expectation.golden,
            texts_in(evidence.golden),
        )
        self.has_texts = REQUEST_TEXTS.name in evidence.golden.parts
        self.expectation = expectation if isinstance(expectation, Expectation) else None
        self.why_no_limit: Phrase = expectation.reason if isinstance(expectation, NoExpectation) else ""
        self.limit = for_own_routes(self.expectation, list(self.golden.rows)).limit if self.expectation else None
        self.greedy = evidence.answer(GREEDY) or {}
        self._failed = [finding.probe for finding in evidence.findings if finding.verdict.is_fault]
        # An answer says nothing of the model if the model was asked something else.
        self.is_misled = TOKENS in self._failed and not said.takes_ids

    @cached_property
    def chats(self) -> list[tuple[Entry, Answer]]:
        """The answers to those conversations that reached the model as the golden has them."""
        is_asked_rightly = TOKENS not in self._failed and TEMPLATE not in self._failed
        return [
            (self.golden[chat.entry], got.answer)
            for chat, got in zip(chats_for(self.texts, self.said), self.evidence.answer(TEMPLATE) or (), strict=False)
            if chat.entry and got.answer and is_asked_rightly and not chat.another_day and len(chat.today.ids) == 1
        ]

    @property
    def neutral(self) -> list[tuple[Entry, Answer]]:
        """Every answer that was generated with the server's penalties switched off."""
        return [*((self.golden[name], answer) for name, answer in self.greedy.items()), *self.chats]

    @property
    def why_no_answers(self) -> str:
        """Why `neutral` is empty."""
        if not self.texts.texts:
            return NO_TEXTS
        is_dated = not self.said.completes and any(chat.another_day for chat in self.texts.chats)
        return _DATED if is_dated else OTHER_TOKENS

    def positions(self, probe: Probe[Positions]) -> Positions:
        if probe is CHAT:
            return {entry.name: on_target(entry, answer, self.texts) for entry, answer in self.chats}
        return self.evidence.answer(probe) or {}

    def errors(self, probe: Probe[Positions]) -> list[float]:
        return [listing.error for listing in numbers.against_golden(self.positions(probe), self.golden)]

    @cached_property
    def unevenness(self) -> float:
        """How far, in nats, a model whose numbers are wrong may also differ from itself. It is 0 for a sound one."""
        drifting = [x.probe for x in self.evidence.findings if x.verdict is Verdict.DRIFT]
        wrong = [error for probe in NUMBERS if probe in drifting for error in self.errors(probe)]
        return CLEARLY_LESS * float(np.median(wrong)) if wrong else 0

    def unless_sound(self, probe: Probe[Any]) -> Finding | None:
        """The skip for a probe of serving, whose fault could not be told from one that earlier probes have found."""
        if not self.limit:
            return skipped(probe.name, SkipCause.EARLIER_STEP, self.why_no_limit)
        if {*self._failed} & {TOKENS, TEMPLATE, GREEDY, SAMPLING, STOPPING, *NUMBERS}:
            return skipped(probe.name, SkipCause.EARLIER_STEP, "short requests have to pass first")
        return None

    def against_itself(self, name: str, listings: list[numbers.Listing], entries: list[str]) -> Finding | None:
        """Holds the server's numbers on one occasion to those on another, under the noise of these entries."""
        if not (listings and self.expectation):
            return None
        finding = numbers.between_occasions(name, listings, entries, self.expectation)
        if finding.verdict is Verdict.DRIFT and rms(np.array([x.error for x in listings])) < self.unevenness:
            return skipped(
                name, SkipCause.EARLIER_STEP, "the server's error on single requests is larger, and would hide it"
            )
        return finding


def refused(evidence: Evidence, probe: Probe[Any]) -> Finding | None:
    return skipped(probe.name, SkipCause.ENGINE, why) if (why := evidence.run(probe).skipped) else None


def without_numbers(probe: Probe[Any]) -> Finding:
    advice = "Ask a server that lists log-probabilities, or let them through your gateway."
    return not_examined(probe.name, NO_NUMBERS, advice=advice, gap="log-probabilities")
