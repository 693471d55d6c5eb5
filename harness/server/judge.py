"""One verdict for a server: its requests first, then its model's numbers, and then what only a server does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.compare.expectation import Expectation, NoExpectation
from harness.compare.inventory import BY_OUTPUT, Item, checked, not_examined, noted, settled
from harness.compare.judge import Demands, Judgement, as_sharding_fault, failed, with_files
from harness.compare.quality import within_limits
from harness.compare.routes import for_own_routes
from harness.compare.sharding import prove_sharded
from harness.compare.verdict import FaultKind, Finding, Link, SkipCause, Verdict, skipped
from harness.protocol import Loaded
from harness.server import generated, numbers, request_link
from harness.server.questions import on_target
from harness.support.spelling import common_start, counted, quoted, some_of
from harness.trace.answers import Positions, Transcript
from harness.trace.golden import Golden
from harness.trace.noise import rms
from harness.trace.wording import FIRST, Wording

NUMBERS = ("prompts", "chat", "random", "long")
# What goes unexamined without each probe.
_SUBJECTS = {
    "tokens": "the tokenizer",
    "template": "the chat template",
    "sampling": "the sampling defaults",
    "stopping": "where it stops",
    "truncation": "long prompts",
    "cache": "the prefix cache",
    "concurrent": "requests among others",
    "streaming": "streamed text",
}
_NO_WORDING = "the golden was recorded for no server; record it again, with the reference at hand"
_NO_NUMBERS = "the server lists no log-probabilities"
_OTHER_TOKENS = "the model is given other tokens"
_CLEARLY_LESS = 3  # with a quantized cache, the error on one token was 6 to 12 times less; with other weights, no less
_SHOWN = 24  # characters


@dataclass(frozen=True)
class Unsharded:
    """The same variant and dtype on one rank."""

    heard: Transcript
    findings: Sequence[Finding]

    @property
    def is_sound(self) -> bool:
        """A fault that the case declares is still a fault. A limit on quality is the same on any ranks."""
        return not any(x.verdict.is_fault and x.kind is not FaultKind.QUALITY for x in self.findings)


class ServerJudge:
    def __init__(self, heard: Transcript, expectation: Expectation | NoExpectation, original: Golden) -> None:
        """The expectation's golden has the served file's weights, if those are known. `original` never has."""
        self._heard, self._said, self._original = heard, heard.description, original
        self._golden, self._wording = expectation.golden, original.wording or Wording()
        self._expectation = expectation if isinstance(expectation, Expectation) else None
        self._why_not = expectation.reason if isinstance(expectation, NoExpectation) else ""
        self._limit = for_own_routes(self._expectation, list(original.rows)).limit if self._expectation else None

        self._unevenness = 0.0  # in nats: how far a model that is wrong may also differ from itself

        tokens = self._unasked("tokens", self._wording.texts) or request_link.judge_tokens(heard, original)
        template = self._unasked("template", self._wording.chats) or request_link.judge_template(
            heard, original, tokens
        )
        self._request = [tokens, template]
        # An answer says nothing of the model if the model was asked something else.
        self._is_misled = tokens.verdict.is_fault and not self._said.takes_ids
        is_asked_rightly = not (tokens.verdict.is_fault or template.verdict.is_fault)
        self._chats = [
            (self._golden[chat.entry], got.answer)
            for chat, got in zip(self._wording.chats, heard.chats, strict=False)
            if got.answer and is_asked_rightly and not chat.another_day and len(chat.today.ids) == 1
        ]
        self._greedy = [(self._golden[name], answer) for name, answer in heard.greedy.items()]
        self.positions: dict[str, Positions] = dict(heard.positions)
        self.positions["chat"] = {x.name: on_target(x, answer, self._wording) for x, answer in self._chats}

    def judge(
        self,
        *,
        files: Sequence[Finding] = (),
        items: Sequence[Item] = (),
        ranks: Sequence[Loaded] = (),
        one_rank: Unsharded | None = None,
        demands: Demands,
    ) -> Judgement:
        of_numbers = self._with_causes([self._numbers(probe) for probe in NUMBERS])
        wrong = [x for each in of_numbers if each.verdict is Verdict.DRIFT for x in self._errors(each.probe)]
        self._unevenness = _CLEARLY_LESS * float(np.median(wrong)) if wrong else 0
        findings = [*self._request, *self._of_defaults(), *of_numbers, self._text(), *self._of_serving()]
        if len(ranks) > 1:
            findings = self._with_sharding(findings, ranks, one_rank)
        has_numbers = any(x.used is not None for x in of_numbers)
        is_right = has_numbers and not any(x.verdict.is_fault for x in of_numbers)
        findings, items = with_files(findings, files, [*items, *self._items()], Link.CONVERSION, same_model=is_right)
        findings.sort(key=lambda x: x.link is not Link.REQUEST)

        on_prompts = {} if self._is_misled else self.positions.get("prompts", {})
        quality = numbers.quality_of_positions(on_prompts, self._original)
        if demands.limits:
            measures = {**(quality.measures if quality and not demands.on_text else {}), **demands.of_outputs}
            why = demands.on_text if isinstance(demands.on_text, str) else _NO_NUMBERS
            findings.append(replace(within_limits(demands.limits, measures, why), link=Link.MODEL))
        # An artifact's items name the probes of an engine's cell.
        best = min(of_numbers, key=lambda x: (x.verdict is Verdict.SKIP, x.skip_cause is SkipCause.NOT_APPLICABLE))
        items = settled(items, [*findings, replace(best, probe=BY_OUTPUT[0])])
        concluded = failed(findings) or self._concluded(findings, has_numbers)
        return replace(concluded, quality=quality, items=items, hides_below=self._hides_below if has_numbers else None)

    def _concluded(self, findings: list[Finding], has_numbers: bool) -> Judgement:
        by_probe = {finding.probe: finding for finding in findings}
        for needed in ("quality", *(() if has_numbers else ("greedy",))):
            if (finding := by_probe.get(needed)) and finding.verdict is Verdict.SKIP:
                return Judgement(
                    verdict=Verdict.SKIP, reason=finding.reason, skip_cause=SkipCause.ENGINE, findings=findings
                )
        used = max(finding.used or 0 for finding in findings)
        reason = f"its error is {used:.0%} of the limit" if has_numbers else "its text is the reference's"
        return Judgement(verdict=Verdict.PASS, reason=reason, findings=findings)

    @property
    def _hides_below(self) -> float | None:
        limit, names = self._limit, [entry.name for entry in self._original.group("text")]
        return limit.multiples.rms * limit.level(names).rms if limit else None

    def _unasked(self, probe: str, samples: Sequence[object]) -> Finding | None:
        if self._original.wording is None:
            return skipped(probe, SkipCause.MACHINE, _NO_WORDING, Link.REQUEST)
        if not samples:
            why = "the reference has no chat template" if self._wording.texts else "a seeded model knows no words"
            return skipped(probe, SkipCause.NOT_APPLICABLE, why, Link.REQUEST)
        return self._refused(probe, Link.REQUEST)

    def _refused(self, probe: str, link: Link) -> Finding | None:
        return skipped(probe, SkipCause.ENGINE, why, link) if (why := self._heard.skipped.get(probe)) else None

    def _of_defaults(self) -> Iterator[Finding]:
        heard, limit = self._heard, None if self._is_misled else self._limit
        by_default = [(self._golden[name], answer) for name, answer in heard.by_default.items()]
        if not (neutral := [*self._greedy, *self._chats]):
            why = heard.skipped.get("greedy", _OTHER_TOKENS if self._wording.texts else _NO_WORDING)
            yield from (skipped(x, SkipCause.EARLIER_STEP, why, Link.REQUEST) for x in ("sampling", "stopping"))
        else:
            pairs = [(heard.greedy[x], answer) for x, answer in heard.by_default.items() if x in heard.greedy]
            moved = self._against_itself("sampling", numbers.against_itself(pairs), list(heard.greedy))
            yield self._refused("sampling", Link.REQUEST) or generated.judge_sampling(
                by_default, neutral, None if self._unevenness else limit, self._golden, self._said, moved
            )
            yield generated.judge_stops(neutral, None if self._unevenness else limit, self._golden, self._said)
        yield self._refused("truncation", Link.REQUEST) or request_link.judge_truncation(heard, self._original)

    def _numbers(self, probe: str) -> Finding:
        if refused := self._refused(probe, Link.MODEL):
            return refused
        if not self._said.top:
            return skipped(probe, SkipCause.ENGINE, _NO_NUMBERS, Link.MODEL)
        if self._is_misled or not self._expectation:
            return skipped(probe, SkipCause.EARLIER_STEP, self._why_not or _OTHER_TOKENS, Link.MODEL)
        positions = {name: steps for name, steps in self.positions.get(probe, {}).items() if steps}
        if listings := numbers.against_golden(positions, self._golden):
            return numbers.judge_listings(probe, listings, list(positions), self._expectation, Link.MODEL)
        if probe == "chat" or (probe == "random" and not self._said.takes_ids):
            return skipped(probe, SkipCause.NOT_APPLICABLE, "the server cannot be given these inputs", Link.MODEL)
        return skipped(probe, SkipCause.ENGINE, "the server gave no log-probabilities for these inputs", Link.MODEL)

    def _with_causes(self, findings: list[Finding]) -> list[Finding]:
        """On a prompt of one token, attention has no choice to get wrong, and other weights err as much as anywhere."""
        if not (wrong := [x.probe for x in findings if x.verdict is Verdict.DRIFT]):
            return findings
        first, others = self._errors(FIRST), [error for probe in wrong for error in self._errors(probe)]
        advice = "It may serve other weights: add --weights with its file, to find out."
        if assumed := self._said.precision.assumed:
            advice += f" The limit is a guess, as {assumed}."
        if attention := self._said.advice.get("attention"):
            advice += f" If the weights are right, suspect a quantized KV cache. {attention}"
        cause = ""
        if first and _CLEARLY_LESS * np.median(first) < rms(np.array(others)):
            cause = (
                f"; a prompt of one token errs only by {np.median(first):.2g}, so the fault lies in attention, "
                "most often in a quantized KV cache"
            )
            advice = self._said.advice.get("attention", "Check the type of its KV cache, and its RoPE settings.")
        return [replace(x, reason=x.reason + cause, advice=advice) if x.probe in wrong else x for x in findings]

    def _text(self) -> Finding:
        answers = [*self._greedy, *self._chats]
        if ill := generated.degenerate(answers, self._golden):
            return ill
        if self._is_misled or not self._limit:
            return skipped("greedy", SkipCause.EARLIER_STEP, self._why_not or _OTHER_TOKENS, Link.MODEL)
        readable = [
            (x, y) for x, y in answers if (y.text is not None if x.name in self._wording.spellings else y.steps)
        ]
        if not readable:
            why = self._heard.skipped.get(
                "greedy", "no prompt could be put to it" if self._original.wording else _NO_WORDING
            )
            return skipped("greedy", SkipCause.ENGINE, why, Link.MODEL)
        return generated.judge_text("greedy", readable, self._limit, Link.MODEL)

    def _of_serving(self) -> Iterator[Finding]:
        fresh = [entry.name for entry in self._golden.entries if entry.group in ("random", "long")]
        problems = {
            "cache": ("a prompt that is in its prefix cache gets other numbers than when it was new", fresh),
            "concurrent": ("a request among others gets other numbers than alone", list(self._heard.greedy)),
        }
        for probe, (problem, names) in problems.items():
            pairs = self._heard.pairs.get(probe, [])
            # No golden has a new prompt's noise, and the odd one is five times as touchy. A fault shows on most.
            parts = [pairs[x : x + 2] for x in range(0, len(pairs), 2)] if probe == "cache" else [pairs]
            found = filter(None, (self._against_itself(probe, numbers.against_itself(x), names) for x in parts))
            ranked = sorted(found, key=lambda x: (x.verdict.is_fault, x.used or 0))
            finding = ranked[(len(ranked) - 1) // 2] if ranked else None
            if not finding:
                yield self._refused(probe, Link.SERVING) or skipped(
                    probe, SkipCause.ENGINE, self._why_not or _NO_NUMBERS, Link.SERVING
                )
            elif finding.verdict.is_fault:
                reason, advice = f"{problem}: {finding.reason}", self._said.advice.get(probe, "")
                yield replace(finding, reason=reason, kind=FaultKind.SERVER, advice=advice)
            elif finding.verdict is Verdict.PASS and probe == "cache" and all(warm.cached == 0 for _, warm in pairs):
                yield skipped(probe, SkipCause.NOT_APPLICABLE, "the server used no prefix cache", Link.SERVING)
            else:
                yield finding
        yield self._refused("streaming", Link.SERVING) or self._streaming()

    def _against_itself(self, probe: str, listings: list[numbers.Listing], names: list[str]) -> Finding | None:
        if not (listings and self._expectation):
            return None
        both = replace(self._expectation, limit=self._expectation.limit.between_cells())
        finding = numbers.judge_listings(probe, listings, names, both, Link.SERVING)
        if finding.verdict is Verdict.DRIFT and rms(np.array([x.error for x in listings])) < self._unevenness:
            return skipped(probe, SkipCause.EARLIER_STEP, "the model's own error would hide it", Link.SERVING)
        return finding

    def _errors(self, probe: str) -> list[float]:
        return [listing.error for listing in numbers.against_golden(self.positions.get(probe, {}), self._golden)]

    def _streaming(self) -> Finding:
        for whole, streamed in (x for x in self._heard.streams if not set(x[0]) & set(x[1])):
            if len(set(whole)) > 1:
                return skipped(
                    "streaming", SkipCause.ENGINE, "its answers differ from one request to the next", Link.SERVING
                )
            at = max(0, common_start(whole[0], streamed[0]) - _SHOWN // 3)
            where = f"{quoted(whole[0][at:][:_SHOWN])} whole, {quoted(streamed[0][at:][:_SHOWN])} streamed."
            reason = "streamed text is not the text that the same request gets whole"
            advice = "Check whatever passes the stream on, such as a proxy, and then the server's own release."
            return Finding(
                "streaming", Verdict.MISMATCH, reason, where, kind=FaultKind.SERVER, link=Link.SERVING, advice=advice
            )
        if not self._heard.streams:
            return skipped("streaming", SkipCause.ENGINE, "no request could be streamed", Link.SERVING)
        return Finding("streaming", Verdict.PASS, "streamed text is the whole text", link=Link.SERVING)

    def _with_sharding(self, findings: list[Finding], ranks: Sequence[Loaded], one: Unsharded | None) -> list[Finding]:
        added, self._unevenness = [prove_sharded(ranks)], 0
        listings = [
            numbers.between(f"{name}, token {at + 1}", step, self.positions[probe][name][at])
            for probe, positions in (one.heard.positions.items() if one and one.is_sound else ())
            for name, steps in positions.items()
            for at, step in steps.items()
            if probe != FIRST and at in self.positions.get(probe, {}).get(name, {})
        ]
        if same := self._against_itself(
            "one-rank", listings, [x.name for x in self._golden.entries if x.group != FIRST]
        ):
            added.append(as_sharding_fault(same, len(ranks)))
        elif not one:
            added.append(
                skipped("one-rank", SkipCause.EARLIER_STEP, "the run on one rank gave nothing to compare with")
            )
        if one and one.is_sound:
            findings = [replace(as_sharding_fault(x, len(ranks)), advice="") for x in findings]
        return findings + [replace(finding, link=Link.SHARDING) for finding in added]

    def _items(self) -> Iterator[Item]:
        yield from (checked(subject, probe) for probe, subject in _SUBJECTS.items())
        yield checked("long inputs", "long")
        asked = {*self._heard.greedy, *(entry.name for entry, _ in self._chats)}
        for entry in (x for x in self._golden.group("text") if x.name not in asked):
            yield not_examined(entry.name, "the server cannot be given its very tokens, or it is too long for it")
        for name, steps in self.positions.get("long", {}).items():
            if not steps and not self._is_misled and (self._said.takes_ids or name in self._wording.spellings):
                yield not_examined(
                    f"an input of {len(self._golden[name].prompt):,} tokens", "the server cannot be given it"
                )
        for name in (name for name, answer in self._heard.greedy.items() if answer.text is None):
            yield not_examined(f"the text for {name}", "the server did not send it")
        if self._heard.unsent:
            yield noted("its errors", f"It failed on {counted(self._heard.unsent, 'answer')} with a broken character")
        declared = self._original.declared.generation if self._original.declared else {}
        sampling = self._said.sampling
        if other := [
            f"{x} {y:g} for {declared[x]:g}"
            for x, y in sampling.items()
            if declared.get(x) is not None and abs(declared[x] - y) > 1e-4
        ]:
            yield noted(
                "its defaults", f"A request that sets none gets other defaults than the reference's: {some_of(other)}"
            )
