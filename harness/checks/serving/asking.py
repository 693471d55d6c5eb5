"""Puts a golden's entries to a server: as ids where it takes them, and otherwise as text."""

import copy
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from harness.checks.serving.texts import ENDING, RequestTexts, texts_in
from harness.core.instance import Instance
from harness.core.trace import ProbeRun
from harness.golden.golden import Entry, Golden
from harness.instances.server.answers import UNREADABLE, Answer, Positions, Step
from harness.instances.server.client import ServerClient
from harness.instances.server.connection import Refused
from harness.instances.server.dialect import Dialect, Prompt, as_chat

FEW_TOKENS = 8
_LAST_STEPS = 16  # of a long input, where each takes a request


def until_refused(answers: Iterable[Any], collect: Callable[[list[Any]], object] = list) -> ProbeRun:
    """Keeps the answers that came before a refusal, which are still evidence."""
    kept, why = [], ""
    try:
        for answer in answers:
            kept.append(answer)
    except Refused as refusal:
        why = str(refusal)
    return ProbeRun(answer=collect(kept), skipped=why)


class Asker:
    def __init__(self, instance: Instance, golden: Golden) -> None:
        self.client, self.golden, self.texts = instance[ServerClient], golden, texts_in(golden)
        self.dialect = self.client.dialect

    @property
    def prompts(self) -> list[Entry]:
        """The entries that the server is to continue."""
        return [x for x in (*self.golden.group("text"), *self.golden.group(ENDING)) if self._prompt(x, 0) is not None]

    def through(self, dialect: Dialect) -> "Asker":
        """As `ServerClient.through`."""
        other = copy.copy(self)
        other.client, other.dialect = self.client.through(dialect), dialect
        return other

    def can_continue(self, entry: Entry, step: int) -> bool:
        """Whether the server can be given the entry up to there, even if not all of it."""
        return self._prompt(entry, step, step) is not None

    def continued(self, entry: Entry, step: int, tokens: int, *, neutral: bool = True) -> Answer:
        prompt = self._prompt(entry, step, step)
        assert prompt is not None
        return self.client.complete(prompt, tokens, neutral=neutral)

    def ask(self, prompt: Prompt, tokens: int) -> Answer:
        """As a completion, or else as a conversation."""
        if self.dialect.completes or not isinstance(prompt, str):
            return self.client.complete(prompt, tokens)
        return self.client.chat(as_chat(prompt), tokens)

    def positions(self, entries: Sequence[Entry]) -> Positions:
        """The server's log-probabilities at each position of the entries' targets."""
        positions = {}
        for entry in entries if self.dialect.top else ():
            is_forced = entry.group in ("random", "long")
            if is_forced and len(entry.prompt) + len(entry.target) <= self.dialect.most_forced:
                positions[entry.name] = dict(enumerate(self.dialect.forced(entry.prompt, entry.target)))
            else:
                start = max(len(entry.target) - _LAST_STEPS, 0)
                positions[entry.name] = self.follow(entry, at=start, ahead=not is_forced)
        return positions

    def follow(self, entry: Entry, answer: Answer | None = None, *, at: int = 0, ahead: bool = True) -> dict[int, Step]:
        """Takes an answer's steps for as long as it keeps to the target, and then asks again from there."""
        steps: dict[int, Step] = {}
        while at < len(entry.target) and self.dialect.top:
            if self._prompt(entry, at) is not None:
                answer = answer or self.continued(entry, at, min(FEW_TOKENS, len(entry.target) - at) if ahead else 1)
                if not answer.steps and answer.asked > 1:
                    answer = self.continued(entry, at, 1)
            # A server that takes only text may have cut it into other tokens.
            is_usable = answer and answer.prompt_tokens in (None, len(entry.prompt) + at)
            taken = on_target(entry, answer, self.texts, at) if answer and is_usable else {}
            steps |= taken
            at, answer = at + max(len(taken), 1), None
        return steps

    def fresh(self, count: int) -> Prompt:
        """A prompt that no cache has. It is random on purpose, and is held only to the server's own answer."""
        words = {x: y for x, y in self.texts.pieces.items() if y[:1] == " " and y[1:].isalpha() and y.isascii()}
        if self.dialect.takes_ids:
            drawn = [token for entry in self.golden.group("random") for token in entry.target]
            return random.choices(list(words) or drawn, k=count)
        return "".join(random.choices(list(words.values()) or [" a", " the", " of", " in"], k=count))

    def _prompt(self, entry: Entry, step: int, up_to: int | None = None) -> Prompt | None:
        """None where the server cannot be given it, or where its target does not fit, by default whole."""
        context, length = self.client.description.context, len(entry.prompt) + len(entry.target[:up_to])
        if not self.dialect.completes or (context and length + FEW_TOKENS > context):
            return None
        if self.dialect.takes_ids:
            return entry.prompt + entry.target[:step]
        spelling = self.texts.spellings.get(entry.name)
        return spelling.before(step) if spelling else None


def on_target(entry: Entry, answer: Answer, known: RequestTexts, first: int = 0) -> dict[int, Step]:
    """The answer's steps that had the entry's own tokens before them."""
    steps = {}
    for at, (step, wanted) in enumerate(zip(answer.steps, entry.target[first:], strict=False), first):
        if not step.top:
            break
        steps[at] = step
        if step.token != wanted and (step.token != known.pieces.get(wanted) or UNREADABLE in known.piece(wanted)):
            break
    return steps
