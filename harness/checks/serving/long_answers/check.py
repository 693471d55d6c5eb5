"""Is each token of a long answer the best one, and does the answer run to its end?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from harness.checks.serving.asking import Asker
from harness.checks.serving.heard import Heard, refused
from harness.checks.serving.long_answers.asking import GENTLE, HEAVY, LongAnswer, long_answers
from harness.checks.serving.long_answers.pieces import InPieces, in_pieces
from harness.checks.serving.long_answers.scores import Score
from harness.checks.serving.texts import FIRST
from harness.compare.expectation import OnOwnWeights
from harness.core.check import Evidence, ModelCheck, Question
from harness.core.failures import NotMeasured
from harness.core.finding import (
    WITH_THE_REFERENCE,
    FaultKind,
    Finding,
    Link,
    Probe,
    Verdict,
    not_examined,
    note,
    out_of_scope,
)
from harness.core.inputs import Conversation
from harness.core.instance import Instance
from harness.core.roundings import Rounding
from harness.core.step import Context, step
from harness.golden.golden import Golden, GoldenFiles
from harness.instances.server.answers import Reply
from harness.instances.server.client import HeavyLoad, ReferenceAtHand, ServerClient
from harness.support.messages import Phrase
from harness.support.spelling import counted, quoted

if TYPE_CHECKING:
    from harness.sources.recorded import Files

LONG_ANSWERS = Probe[list[LongAnswer] | InPieces]("long-answers", "long answers", generates=True, is_a_feature=True)

_NEARLY_ALL = 0.9  # of the tokens asked for. A text can be cut into fewer than the model took.
_FEWEST_FOR_A_PENALTY = 4  # wrong tokens, all of which pass over a repeat
_FOR_A_CUT = "Look for a limit on tokens or on time, in the server and in whatever passes its stream on."
_FOR_WRONG_TOKENS = "Try it without speculative decoding, then with one request at a time, and then another release."


@dataclass(frozen=True)
class _Scores:
    scores: Sequence[Score] = ()
    why_not: Phrase = ""


@dataclass(frozen=True)
class _Judged:
    when: str
    asked: int
    reply: Reply
    score: Score
    is_a_chat: bool = False


class LongAnswers(ModelCheck):
    probes = (LONG_ANSWERS,)
    link = Link.SERVING
    needs = (ServerClient,)

    def ask(self, instance: Instance, golden: Golden) -> Iterator[Question]:
        ask = long_answers if instance.find(ReferenceAtHand) else in_pieces
        yield LONG_ANSWERS, partial(ask, Asker(instance, golden), HEAVY if instance.find(HeavyLoad) else GENTLE)

    async def follow_up(self, files: "Files", evidence: Evidence) -> _Scores | None:
        heard, answers = Heard(evidence), evidence.answer(LONG_ANSWERS)
        if not (answers and isinstance(answers, list)) or heard.unless_sound(LONG_ANSWERS):
            return None
        own = heard.expectation if isinstance(heard.expectation, OnOwnWeights) else None
        job = score_answers(files.recorded.of_the_model, answers, own.weights if own else None, _tie(heard))
        try:
            environment = own.environment if own else None
            return _Scores(await files.recorded.reference.measure(job, "scoring long answers", environment))
        except NotMeasured as error:
            return _Scores(why_not=error.reason)

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        heard, answers = Heard(evidence), evidence.answer(LONG_ANSWERS) or []
        scores = evidence.get(_Scores) or _Scores()
        if unjudged := heard.unless_sound(LONG_ANSWERS) or refused(evidence, LONG_ANSWERS):
            yield unjudged
        elif scores.why_not:
            yield not_examined(LONG_ANSWERS.name, scores.why_not, advice=WITH_THE_REFERENCE)
        elif isinstance(answers, InPieces):
            reply = Reply(finish="stop" if answers.answer.stopped else "length", generated=answers.answer.generated)
            score = answers.score(2**0.5 * _tie(heard), heard.texts)  # both sides are rounded
            yield from _findings(
                [_Judged("among other requests", answers.asked, reply, score)], "its own, in short pieces"
            )
            yield note("Without the reference, its long answer was held to what it gives in short pieces.")
        else:
            pairs = zip(answers, scores.scores, strict=False)
            judged = [_Judged(x.when, x.asked, x.reply, y, isinstance(x.request, Conversation)) for x, y in pairs]
            yield from [penalty] if (penalty := _penalty(judged, heard)) else _findings(judged, "the reference's")


@step
def score_answers(
    context: Context, files: GoldenFiles, answers: Sequence[LongAnswer], weights: Rounding | None, tie: float
) -> list[Score]:
    from harness.checks.serving.long_answers.scoring import Scorer

    return list(map(Scorer(context, files.load(), weights, tie).score, answers))


def _tie(heard: Heard) -> float:
    assert heard.limit
    return heard.limit.tie([entry.name for entry in heard.golden.entries if entry.group != FIRST])


def _penalty(judged: Sequence[_Judged], heard: Heard) -> Finding | None:
    """A penalty passes over only tokens that have occurred. The `sampling` probe has cleared its completions."""
    wrong = [token for each in judged for token in each.score.wrong if token.got is not None]
    in_chats = all(each.is_a_chat for each in judged if each.score.wrong)
    if len(wrong) < _FEWEST_FOR_A_PENALTY or not (in_chats and all(token.passes_over_a_repeat for token in wrong)):
        return None
    reason = f"{heard.said.title} applies a penalty to conversations by default, even at temperature 0"
    where = f"{len(wrong)} tokens are not the reference's, and each stands where that repeats an earlier one."
    advice = heard.said.advice.get("sampling", "")
    return Finding(
        LONG_ANSWERS.name, Verdict.MISMATCH, reason, where, kind=FaultKind.SERVER, link=Link.REQUEST, advice=advice
    )


def _findings(judged: Sequence[_Judged], whose: str) -> Iterator[Finding]:
    name, longest = LONG_ANSWERS.name, max((each.score.scored for each in judged), default=0)
    if wrong := _wrong_tokens(judged, whose):
        yield Finding(name, Verdict.MISMATCH, *wrong, kind=FaultKind.SERVER, advice=_FOR_WRONG_TOKENS)
    elif cut := next(filter(None, map(_cut_short, judged)), None):
        yield Finding(name, Verdict.MISMATCH, *cut, kind=FaultKind.SERVER, advice=_FOR_A_CUT)
    elif not judged or longest < _NEARLY_ALL * min(max(each.score.tokens for each in judged), GENTLE.tokens):
        why = f"only the first {counted(longest, 'token')} of an answer could be followed from its text"
        yield not_examined(name, why, advice="Accept this if the model's answers are short, or are not text.")
    else:
        total = sum(each.score.scored for each in judged)
        yield Finding(
            name, Verdict.PASS, f"{total:,} tokens in {counted(len(judged), 'answer')} are {whose}, up to a near tie"
        )
        if longest < _NEARLY_ALL * GENTLE.tokens:
            is_its_end = all(each.reply.finish == "stop" for each in judged)
            yield out_of_scope(
                f"answers of over {longest} tokens", "the model ends before" if is_its_end else "its context is short"
            )


def _wrong_tokens(judged: Sequence[_Judged], whose: str) -> tuple[str, str] | None:
    wrong = [(each, token) for each in judged for token in each.score.wrong if token.got is not None]
    if not wrong:
        return None
    answer, first = min(wrong, key=lambda pair: pair[1].at)
    reason = f"{len(wrong)} of {sum(each.score.scored for each in judged):,} tokens in long answers are not {whose}"
    if first.at > GENTLE.tokens // 4:
        reason += f", none of them before token {first.at + 1}"
    if (
        answer.when != "alone"
        and any(x.when == "alone" for x in judged)
        and all(x.when == answer.when for x, _ in wrong)
    ):
        reason += ", and the answer that it gave alone is right"
    where = f"First: token {first.at + 1} of an answer {answer.when} is {quoted(first.got or '')}"
    return reason, f"{where}, which is {first.behind:.2g} nats behind {quoted(first.wanted)}."


def _cut_short(answer: _Judged) -> tuple[str, str] | None:
    score, reply, start = answer.score, answer.reply, f"an answer {answer.when} is cut short"
    for token in score.wrong:
        return f"{start}: it ends after {token.at} tokens", f"The model goes on with {quoted(token.wanted)}."
    if not reply.finish:
        return f"{start}: its stream breaks off after {score.tokens} tokens", "It gives no reason for its end."
    if reply.flaw or reply.finish not in ("stop", "length"):
        return f"{start}: it ends after {score.tokens} tokens", reply.flaw or f"Its reason is {quoted(reply.finish)}."
    is_short = score.tokens < _NEARLY_ALL * answer.asked or (reply.generated or answer.asked) < answer.asked - 1
    if reply.finish == "length" and is_short:
        reason = f"{start}: it has {score.tokens} tokens, where {answer.asked} were asked for"
        return reason, "It says that it came to its limit."
    return None
