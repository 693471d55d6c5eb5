"""Scores generated text under the reference, in one pass. Each token has to be the best, up to a tie.

A client gets only text, and a text can be cut into tokens in several ways. So where a token seems wrong, one that is
within the tie and spells the same text takes its place, and the pass is run again.
"""

import contextlib
from collections.abc import Sequence
from datetime import date

import numpy as np

from harness.backends.client import client_for
from harness.checks.serving.long_answers.asking import LongAnswer
from harness.checks.serving.long_answers.scores import Score, WrongToken
from harness.checks.serving.spelling import Speller
from harness.core.inputs import Conversation
from harness.core.roundings import Rounding
from harness.core.step import Context
from harness.golden.golden import Golden, Input
from harness.golden.sketch import Floats
from harness.instances.server.answers import UNREADABLE, Reply
from harness.reference import rounded
from harness.reference.model import load_reference
from harness.tokenizer.conversations import has_a_default_date, turn_of, written
from harness.tokenizer.dates import written_on
from harness.tokenizer.tokenizing import load_tokenizer

_MOST_PASSES, _MOST_RIVALS = 12, 64


class Scorer:
    def __init__(self, context: Context, golden: Golden, weights: Rounding | None, tie: float) -> None:
        reference = load_reference(context, golden.facts)
        self._client, self._golden, self._tie = client_for(reference, golden, context.progress), golden, tie
        self._speller = Speller(context.reference_path, load_tokenizer(context.reference_path))
        self._penalty = max(golden.declared.generation.get("repetition_penalty") or 1, 1)
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(rounded.applied(weights, reference.model))

    def score(self, answer: LongAnswer) -> Score:
        """Where the prompt has a date, that of any day on earth may be the right one."""
        scores = []
        for prompt in self._prompts(answer):
            scores.append(self._scored(prompt, answer))
            if not scores[-1].wrong:
                break
        return min(scores, key=lambda score: len(score.wrong), default=Score(tokens=0, scored=0))

    def _prompts(self, answer: LongAnswer) -> list[list[int]]:
        if not isinstance(request := answer.request, Conversation):
            return [request if isinstance(request, list) else self._speller.encode(request, add_special_tokens=True)]
        marked = written(self._speller.tokenizer, request, marks_dates=bool(answer.days)) or ""
        texts = list(dict.fromkeys(written_on(date.fromisoformat(day), marked) for day in answer.days)) or [marked]
        texts += (
            [written(self._speller.tokenizer, request) or ""] if has_a_default_date(self._speller.tokenizer) else []
        )
        shown = [text for text in texts if answer.shown and text.endswith(answer.shown)]
        return [self._speller.encode(text, add_special_tokens=False) for text in shown or texts if text]

    def _scored(self, prompt: list[int], answer: LongAnswer) -> Score:
        text, is_broken, _ = self._generated(answer).partition(UNREADABLE)
        ids = self._ids_of(text, answer.reply) if answer.ids is None else answer.ids
        has_ended = answer.reply.finish == "stop" and not is_broken and answer.ids is None
        start = 0
        for _ in range(_MOST_PASSES):
            rows, wrong = self._logits(prompt, ids), list[WrongToken]()
            for at in range(start, len(ids)):
                if not (rivals := self._rivals_of(ids[at], rows[at], prompt + ids[:at])):
                    continue
                if answer.ids is None and (cut := self._cut_anew(ids, at, rivals, is_trimmed=answer.reply.is_split)):
                    if wrong:
                        continue  # the answer has failed, and another pass would only count its faults better
                    ids, start = cut, at + 1
                    break
                if answer.ids is None and UNREADABLE in self._piece(ids[at]) and UNREADABLE in self._piece(rivals[0]):
                    return Score(tokens=len(ids), scored=at, wrong=wrong)  # its bytes may have been cut otherwise
                wrong.append(self._wrong(at, ids[at], rivals[0], rows[at], prompt + ids[:at]))
            else:
                if answer.reply.is_split and wrong and not wrong[0].at:
                    return Score(tokens=len(ids), scored=0)  # it began with a marker that the template does not write
                wrong += self._wrong_end(len(ids), rows[-1], prompt + ids) if has_ended else []
                if is_broken and UNREADABLE in answer.reply.content + answer.reply.reasoning:
                    wrong += self._wrong_break(len(ids), rows[-2:], prompt + ids)
                return Score(
                    tokens=(answer.reply.generated or answer.asked) if is_broken else len(ids),
                    scored=len(ids),
                    wrong=wrong,
                )
        return Score(tokens=len(ids), scored=start)

    def _generated(self, answer: LongAnswer) -> str:
        """The model's own text. Where the server has split off the reasoning, the template puts it back."""
        reply = answer.reply
        if not (reply.reasoning and isinstance(answer.request, Conversation)):
            return reply.content
        turn, last = turn_of(self._speller.tokenizer, answer.request, reply.message), reply.content or reply.reasoning
        if not (turn and reply.reasoning.strip() in turn and last.strip() in turn):
            return reply.reasoning + UNREADABLE * bool(reply.content)  # what follows it cannot be placed
        return turn[: turn.rindex(last.strip()) + len(last.strip())]

    def _ids_of(self, text: str, reply: Reply) -> list[int]:
        """A stream usually has a chunk for each token, and then shows how the model cut its text."""
        usual = self._speller.inner_ids(text)
        if "".join(reply.chunks) != text or not reply.generated:
            return usual
        chunked = [token for chunk in reply.chunks for token in self._speller.inner_ids(chunk)]
        is_nearer = abs(len(chunked) - reply.generated) < abs(len(usual) - reply.generated)
        return chunked if is_nearer and self._speller.inner_text(chunked) == text else usual

    def _logits(self, prompt: list[int], ids: list[int]) -> Floats:
        """A row for each token, and one for what follows the last."""
        ((_, rows),) = self._client.by_group([Input(name="", group="long", prompt=prompt, target=[*ids, 0])])
        return rows[:, : self._golden.facts.width]

    def _bar(self, row: Floats, before: Sequence[int]) -> float:
        """The best logit. Servers apply the reference's own repetition penalty to all earlier tokens, some or none."""
        if self._penalty == 1:
            return float(row.max())
        lowered, seen = row.copy(), [token for token in set(before) if token < len(row)]
        lowered[seen] = np.minimum(row[seen] * self._penalty, row[seen] / self._penalty)
        return float(lowered.max())

    def _rivals_of(self, token: int, row: Floats, before: Sequence[int]) -> list[int]:
        """The tokens that are within the tie, best first. There are none if this one is."""
        least = self._bar(row, before) - self._tie
        if token < len(row) and row[token] >= least:
            return []
        within = np.flatnonzero(row >= least)
        return [int(x) for x in within[np.argsort(-row[within])][:_MOST_RIVALS]]

    def _cut_anew(self, ids: list[int], at: int, rivals: Sequence[int], *, is_trimmed: bool) -> list[int] | None:
        """The same text with a rival in that place. Servers hide special tokens, and trim the ends of an answer."""
        rest = self._speller.inner_text(ids[at:])
        for rival in (x for x in rivals if x not in self._golden.facts.end_ids):
            piece, after = self._piece(rival), None
            if piece and UNREADABLE not in piece and rest.startswith(piece):
                after = rest.removeprefix(piece)
            elif rival in self._speller.added and not piece.isspace():
                after = rest
            elif piece.rstrip() == rest.rstrip():
                after = ""
            elif (is_trimmed or not at) and UNREADABLE not in piece and rest.lstrip().startswith(piece.strip()):
                after = rest.lstrip().removeprefix(piece.strip())
                after = after.lstrip() if piece != piece.rstrip() else after
            if after is not None:
                return [*ids[:at], rival, *self._speller.inner_ids(after)]
        return None

    def _wrong_end(self, at: int, row: Floats, before: Sequence[int]) -> list[WrongToken]:
        """An answer may end at any special token, or at white space that the server has trimmed before one."""
        end = max(self._golden.facts.end_ids, key=lambda token: row[token], default=len(row))
        rivals = self._rivals_of(end, row, before)
        if not rivals or any(x in self._speller.added or UNREADABLE in self._piece(x) for x in rivals):
            return []
        spaces = [x for x in rivals if self._piece(x).isspace()][:1]
        if spaces and not self._rivals_of(end, self._logits(list(before), spaces)[-1], before):
            return []
        return [WrongToken(at, None, self._piece(rivals[0]), float(row[rivals[0]] - row[min(end, len(row) - 1)]))]

    def _wrong_break(self, at: int, rows: Floats, before: Sequence[int]) -> list[WrongToken]:
        """A character can break only at a token that is a part of one. It may begin with the space before."""
        rivals = [token for row in rows for token in self._rivals_of(len(row), row, before)]
        if any(UNREADABLE in self._piece(token) for token in rivals):
            return []
        return [WrongToken(at, UNREADABLE, self._piece(int(rows[-1].argmax())), self._tie)]

    def _wrong(self, at: int, token: int, best: int, row: Floats, before: Sequence[int]) -> WrongToken:
        behind = float(row[best] - (row[token] if token < len(row) else row.min()))
        return WrongToken(at, self._piece(token), self._piece(best), behind, best in before)

    def _piece(self, token: int) -> str:
        return self._speller.inner_text([token])
