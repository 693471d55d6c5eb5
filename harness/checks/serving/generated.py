"""Judges what a server generates: its text, its sampling defaults, and where it stops."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from harness.checks.decoding.tokens import STUCK_LENGTH
from harness.checks.serving.numbers import text_of
from harness.checks.serving.requests import passed, request_fault
from harness.checks.serving.texts import RequestTexts, texts_in
from harness.compare.limit import Limit
from harness.compare.logits import place
from harness.core.finding import FaultKind, Finding, SkipCause, Verdict, skipped
from harness.golden.golden import Entry, Golden
from harness.golden.sketch import REST, TOP_COLUMNS
from harness.instances.server.answers import UNREADABLE, Answer, Description, Token
from harness.support.spelling import common_start, quoted

Answers = Sequence[tuple[Entry, Answer]]

PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "dry_multiplier": 0}
LONG_ANSWER = 1024  # tokens. A default limit from here on only guards against answers that never end.
_EQUAL = 1e-3  # nats: a server's list and its choice can be rounded apart
_SHOWN = 16  # characters


@dataclass(frozen=True)
class Divergence:
    """Where an answer leaves the reference's."""

    entry: Entry
    step: int
    got: str
    has_ended: bool
    behind: float  # how far the reference holds that choice behind its own, at the least


@dataclass(frozen=True)
class PassedOver:
    """The server's own best token, where it chose another."""

    entry: Entry
    step: int
    best: Token
    chosen: Token
    is_a_repeat: bool


def unexplained(answers: Answers, limit: Limit) -> list[Divergence]:
    divergences = (_divergence(entry, answer, limit.golden) for entry, answer in answers)
    tie = limit.tie([entry.name for entry, _ in answers]) if answers else 0
    return [divergence for divergence in divergences if divergence and divergence.behind > tie]


def first_is_behind(entry: Entry, step: int, answer: Answer, golden: Golden) -> float:
    """How far the one token of an answer is behind the reference's best at that step, at the least."""
    known, text = texts_in(golden), (answer.text or "").strip()
    if not answer.steps or not (text or isinstance(answer.steps[0].token, int)):
        return 0
    listed = [answer.steps[0].token] if isinstance(answer.steps[0].token, int) else []
    if not text or not known.pieces or UNREADABLE in text:
        return _behind(entry, step, listed) if listed else 0
    spelled = [token for token in entry.ids[step].tolist() if known.piece(token).strip() == text]
    return max(_behind(entry, step, spelled), _behind(entry, step, listed) if listed else 0)


def degenerate(answers: Answers, golden: Golden) -> Finding | None:
    """Most outputs have to be ill: any fault makes the odd one stick."""
    known, ill = texts_in(golden), []
    for entry, answer in answers:
        body = [token for token in entry.target if token not in golden.facts.end_ids]
        tokens = [step.token for step in answer.steps]
        if len(tokens) >= STUCK_LENGTH and len(set(tokens)) == 1 < len(set(body)) and tokens[0] != body[0]:
            ill.append(f"{quoted(text_of(tokens[0], known))} over and over")
        elif answer.text == "" and len(body) >= STUCK_LENGTH and known.pieces:
            ill.append("empty")
    if 2 * len(ill) <= len(answers):
        return None
    reason = f"{len(ill)} of {len(answers)} outputs are {ill[0]}"
    return Finding("greedy", Verdict.DEGENERATE, reason, kind=FaultKind.TOKENS)


def judge_text(probe: str, answers: Answers, limit: Limit) -> Finding:
    golden = limit.golden
    wrong = [x for x in unexplained(answers, limit) if not (x.has_ended or _should_end(x, golden))]
    if not wrong:
        return Finding(probe, Verdict.PASS, f"{len(answers)} outputs are the reference's, up to a near tie")
    reason = f"{len(wrong)} of {len(answers)} outputs differ from the reference's by more than rounding explains"
    return Finding(probe, Verdict.MISMATCH, reason, _first(wrong[0], golden), kind=FaultKind.TOKENS)


def judge_sampling(
    by_default: Answers, neutral: Answers, limit: Limit | None, golden: Golden, said: Description, moved: Finding | None
) -> Finding:
    """`moved` holds the log-probabilities under the server's defaults to those with its penalties off."""
    declared = golden.declared.generation
    own = {key: value for key, value in said.sampling.items() if key in PENALTIES and value != PENALTIES[key]}
    undue = [
        f"{x.replace('_', ' ')} of {y:.3g}"
        for x, y in own.items()
        if not math.isclose(y, declared.get(x, 0), rel_tol=1e-4)
    ]
    texts = {entry.name: answer.text for entry, answer in neutral}
    changed = sum(answer.text != texts.get(entry.name) for entry, answer in by_default)
    effect = f"That changes {changed} of {len(by_default)} outputs."
    if undue:
        return request_fault("sampling", f"{said.title} applies a {' and a '.join(undue)} by default", effect, said)
    if said.overrides:
        return request_fault("sampling", f"{said.title} adds {' and '.join(said.overrides)} to each request", "", said)
    if any(declared.get(key, off) != off for key, off in PENALTIES.items()) and not own:
        if "repetition_penalty" in said.sampling:
            return passed("sampling", "it has no penalty, where the reference's generation_config.json has one")
        why = "the reference's generation_config.json has a penalty, and the server does not say which it has"
        return skipped("sampling", SkipCause.ENGINE, why)
    if own:
        return passed("sampling", "its penalty is that of the reference's generation_config.json")
    over = [x for x in _passed_over([*by_default, *neutral], golden) if not _is_end(x.best, golden)]
    if over:
        first, known = over[0], texts_in(golden)
        is_a_penalty = all(x.is_a_repeat for x in over)  # a penalty can make it pass over no other token
        cause = "applies a repetition penalty by default" if is_a_penalty else "does not take its likeliest token"
        best, chosen = (quoted(text_of(token, known)) for token in (first.best, first.chosen))
        where = f"First: {place(first.entry, first.step)}: it rates {best} highest, and takes {chosen}."
        where += f" {effect}" if changed else ""
        return request_fault("sampling", f"{said.title} {cause}, even at temperature 0", where, said)
    is_moved = moved and moved.verdict.is_fault
    if is_moved or (limit and unexplained(by_default, limit) and not unexplained(neutral, limit)):
        reason = f"{said.title} applies a penalty by default: its output changes when a request switches penalties off"
        return request_fault("sampling", reason, effect, said)
    if not any(answer.steps for _, answer in (*by_default, *neutral)) and not limit:
        return skipped("sampling", SkipCause.ENGINE, "the server lists no log-probabilities")
    return passed("sampling", "at temperature 0 its defaults change nothing")


def judge_stops(answers: Answers, limit: Limit | None, golden: Golden, said: Description) -> Finding:
    def fault(problem: str, where: str) -> Finding:
        return request_fault("stopping", f"{said.title} {problem}", where, said)

    for entry, answer in answers:
        ends = [at for at, step in enumerate(answer.steps) if _is_end(step.token, golden)]
        if ends and ends[0] < len(answer.steps) - 1:
            return fault("goes on after the EOS token", f"First: {place(entry, ends[0])}.")
        if answer.generated is not None and answer.generated > answer.asked:
            return fault(
                f"gives {answer.generated} tokens where {answer.asked} were asked for", f"First: {entry.name}."
            )
        if answer.generated is not None and answer.generated < answer.asked and not answer.stopped:
            return fault(f"stops at a limit of its own, after {answer.generated} tokens", f"First: {entry.name}.")
    for over in (x for x in _passed_over(answers, golden) if _is_end(x.best, golden)):
        where = f"First: {place(over.entry, over.step)}: it rates the EOS token highest, and goes on."
        return fault("ignores the EOS token, so an answer does not stop", where)
    if said.ignores_end:
        where = "This release still stops there, and others do not." if any(x.stopped for _, x in answers) else ""
        return fault("is set to ignore the EOS token", where)
    if said.stop_words:
        return fault(f"ends an answer at {quoted(said.stop_words[0])}, which is an ordinary token", "")
    due = min(LONG_ANSWER, golden.declared.generation.get("max_new_tokens") or LONG_ANSWER)
    if said.most_new_tokens is not None and said.most_new_tokens < due:
        return fault(f"cuts each answer at {said.most_new_tokens} tokens, unless a request says otherwise", "")
    divergences = unexplained(answers, limit) if limit else []
    # Where other tokens are wrong too, a wrong end is only one of them.
    for divergence in divergences if all(x.has_ended or _should_end(x, golden) for x in divergences) else ():
        problem = "stops before the EOS token" if divergence.has_ended else "goes on where the reference ends"
        return fault(problem, _first(divergence, golden))
    if any(answer.stopped for _, answer in answers):
        return passed("stopping", "it stops at the EOS token, and at a request's limit")
    if not texts_in(golden).chats and not any(x.target[-1] in golden.facts.end_ids for x, _ in answers):
        return passed("stopping", "it stops at a request's limit; the reference ends none of these outputs")
    return skipped("stopping", SkipCause.ENGINE, "no output came to an EOS token")


def reference_text(entry: Entry, golden: Golden) -> str | None:
    if not (spelling := texts_in(golden).spellings.get(entry.name)):
        return None
    return spelling.text[spelling.starts[0] : spelling.starts[-1 - (entry.target[-1] in golden.facts.end_ids)]]


def _passed_over(answers: Answers, golden: Golden) -> Iterator[PassedOver]:
    known = texts_in(golden)
    for entry, answer in answers:
        spelling = known.spellings.get(entry.name)
        before = spelling.text[: spelling.starts[0]] if spelling else ""
        for at, step in enumerate(answer.steps):
            best = max(step.top, key=step.top.__getitem__, default=step.token)
            if step.top.get(best, step.logprob) > step.logprob + _EQUAL:
                if best == "" and at == len(entry.target) - 1:
                    best = entry.target[at]  # a server may hide the EOS token's text
                earlier = [*entry.prompt, *(each.token for each in answer.steps[:at])]
                yield PassedOver(
                    entry,
                    at,
                    best,
                    step.token,
                    best in earlier or (isinstance(best, str) and best != "" and best in before),
                )


def _is_end(token: Token, golden: Golden) -> bool:
    return token in (*golden.facts.end_ids, *map(texts_in(golden).piece, golden.facts.end_ids))


def _should_end(divergence: Divergence, golden: Golden) -> bool:
    return divergence.entry.target[divergence.step] in golden.facts.end_ids


def _first(divergence: Divergence, golden: Golden) -> str:
    wanted = quoted(texts_in(golden).piece(divergence.entry.target[divergence.step]))
    got = "nothing" if divergence.has_ended else quoted(divergence.got)
    return f"First: {place(divergence.entry, divergence.step)}: {wanted} expected, {got} here."


def _divergence(entry: Entry, answer: Answer, golden: Golden) -> Divergence | None:
    """By its text where the golden has that, since the text is what users get. Otherwise by its ids."""
    known = texts_in(golden)
    if entry.name in known.spellings:
        return None if answer.text is None else _divergence_of_text(entry, answer, answer.text, golden)
    for at, (step, wanted) in enumerate(zip(answer.steps, entry.target, strict=False)):
        if isinstance(step.token, int) and step.token != wanted:
            has_ended = step.token in golden.facts.end_ids
            return Divergence(entry, at, known.piece(step.token), has_ended, _behind(entry, at, [step.token]))
    return None


def _divergence_of_text(entry: Entry, answer: Answer, text: str, golden: Golden) -> Divergence | None:
    known, end_ids = texts_in(golden), golden.facts.end_ids
    spelling = known.spellings[entry.name]
    # Servers differ in whether they show a special token, and in the space that an answer starts with.
    count = next((at for at, x in enumerate(entry.target) if x in known.added), len(entry.target))
    count = min(count, answer.asked)
    wanted = spelling.text[spelling.starts[0] : spelling.starts[count]].lstrip()
    starts = [max(0, start - spelling.starts[count] + len(wanted)) for start in spelling.starts[: count + 1]]
    text, ends_next = text.lstrip(), count < min(answer.asked, len(entry.target)) and entry.target[count] in end_ids
    if text.rstrip() == wanted.rstrip() or (text.startswith(wanted) and not ends_next):
        return None
    at = common_start(wanted, text)
    # The character may belong to either of two tokens, as in " the" against " there".
    steps = [x for x in range(count + ends_next) if starts[x] <= at and (x == count or starts[x + 1] >= at)]
    behind = min(_behind(entry, x, list(_rivals(entry, x, text[starts[x] :], known, end_ids, starts))) for x in steps)
    return Divergence(entry, steps[-1], text[starts[steps[-1]] :][:_SHOWN], answer.stopped and at == len(text), behind)


def _rivals(
    entry: Entry, step: int, rest: str, known: RequestTexts, end_ids: Sequence[int], starts: list[int]
) -> Iterator[int]:
    """The tokens, other than the reference's, that could have given the rest of the text."""
    for token in (x for x in entry.ids[step].tolist() if x != entry.target[step]):
        piece = known.piece(token).lstrip() if starts[step] == 0 else known.piece(token)
        whole, broken, _ = piece.partition(UNREADABLE)
        if token in end_ids:
            fits = not rest.strip()
        elif broken:
            fits = not rest.strip() or (rest.startswith(whole) and not rest[len(whole) :][:1].isascii())
        else:
            fits = token in known.added or (rest + " \n").startswith(piece) or (piece.isspace() and not rest.strip())
        if fits:
            yield token


def _behind(entry: Entry, step: int, tokens: Sequence[int]) -> float:
    """How far the likeliest of these is behind the best token. Any that the golden does not list is at least so far."""
    top: Mapping[int, float] = dict(zip(entry.ids[step].tolist(), entry.sketch.values[step, TOP_COLUMNS], strict=True))
    unlisted = min(float(entry.sketch.values[step, REST]), float(sorted(top.values())[len(top) // 2]))
    return float(max(top.values()) - max([unlisted, *(top.get(token, unlisted) for token in tokens)]))
