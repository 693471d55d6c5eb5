"""The requests that a server gets: only inference and information, and four at a time at most."""

import contextlib
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from harness.server.connection import BrokenCharacter, InternalError, Refused
from harness.server.dialect import Dialect, Prompt, as_chat
from harness.trace.answers import Answer, ChatAnswer, Positions, Rendered, Step, Transcript
from harness.trace.golden import Entry, Golden
from harness.trace.wording import ENDING, FIRST, LONG_TEXT, UNREADABLE, Messages, Wording

AT_A_TIME = 4
_FEW_PROMPTS = 8  # for the probes that hold a server to itself
_FEW_TOKENS = 8
_LAST_STEPS = 16  # of a long input, where each takes a request
_FRESH_PROMPTS = 3
_FRESH_TOKENS = 96  # several blocks of any prefix cache
_STREAM_TRIES = 4  # two runs need not agree, so only a difference that keeps coming back is the stream's
_TO_ECHO = "雪 снег 🙂 雪 снег 🙂 雪 снег 🙂"  # a model goes on with characters that take several tokens
_PAST_THE_CONTEXT = 64
# A server that refuses a long prompt computes nothing. One that may cut it computes its whole context.
_LONGEST_TO_REFUSE, _LONGEST_TO_CUT, _PAST_USUAL_CONTEXTS = 40_000, 8_448, 4_200
_NO_COMPLETIONS = "the server takes only conversations"


class Questions:
    def __init__(self, dialect: Dialect, golden: Golden, progress: Callable[[str], None]) -> None:
        self._dialect, self._golden, self._progress = dialect, golden, progress
        self._wording = golden.wording or Wording()
        self._heard = Transcript(description=dialect.describe(golden))
        self._prompts = [x for x in (*golden.group("text"), *golden.group(ENDING)) if self._prompt(x, 0) is not None]

    def ask(self) -> Transcript:
        probes = {"tokens": self._tokens, "template": self._chats, "greedy": self._greedy, "sampling": self._defaults}
        probes |= {"prompts": self._on_prompts, "random": self._random, "long": self._long, FIRST: self._first}
        probes |= {"cache": self._cache, "concurrent": self._concurrent, "streaming": self._streams}
        for name, probe in (probes | {"truncation": self._truncation}).items():
            self._progress(name)
            try:
                probe()
            except Refused as refusal:
                self._heard.skipped[name] = str(refusal)
        self._heard.requests = self._dialect.connection.requests
        return self._heard

    def _tokens(self) -> None:
        """The first text goes the way of a real request, even where the server would show its ids."""
        tokenized: list[list[int] | int] = []
        for sample in self._wording.texts:
            ids = self._dialect.tokenize(sample.text) if tokenized else None
            if ids is None and (count := self._complete(sample.text, 1).prompt_tokens) is None:
                raise Refused(200, "the server does not count a prompt's tokens")
            tokenized.append(count or 0 if ids is None else ids)
        self._heard.tokenized = tokenized

    def _chats(self) -> None:
        for chat in self._wording.chats:
            try:
                answer = self._dialect.chat(chat.messages, len(self._golden[chat.entry].target))
                self._heard.chats.append(ChatAnswer(self._dialect.render(chat.messages), answer))
            except Refused as refusal:
                if refusal.status in (404, 405, 501):
                    raise
                self._heard.chats.append(ChatAnswer(Rendered(), None, str(refusal)))

    def _greedy(self) -> None:
        for entry in self._prompts:
            self._heard.greedy[entry.name] = self._continue(entry, 0, len(entry.target))

    def _defaults(self) -> None:
        for entry in self._prompts:
            self._heard.by_default[entry.name] = self._continue(entry, 0, len(entry.target), neutral=False)

    def _on_prompts(self) -> None:
        asked = self._heard.greedy
        self._heard.positions["prompts"] = {name: self._follow(self._golden[name], asked[name]) for name in asked}

    def _random(self) -> None:
        self._heard.positions["random"] = self._positions(self._golden.group("random"))

    def _long(self) -> None:
        self._heard.positions["long"] = self._positions([*self._golden.group("long"), *self._golden.group(LONG_TEXT)])

    def _first(self) -> None:
        self._heard.positions[FIRST] = self._positions(self._golden.group(FIRST))

    def _positions(self, entries: Sequence[Entry]) -> Positions:
        positions = {}
        for entry in entries if self._dialect.top else ():
            is_forced = entry.group in ("random", "long")
            if is_forced and len(entry.prompt) + len(entry.target) <= self._dialect.most_forced:
                positions[entry.name] = dict(enumerate(self._dialect.forced(entry.prompt, entry.target)))
            else:
                positions[entry.name] = self._follow(
                    entry, at=max(len(entry.target) - _LAST_STEPS, 0), ahead=not is_forced
                )
        return positions

    def _follow(
        self, entry: Entry, answer: Answer | None = None, *, at: int = 0, ahead: bool = True
    ) -> dict[int, Step]:
        """Takes an answer's steps for as long as it keeps to the target, and then asks again from there."""
        steps: dict[int, Step] = {}
        while at < len(entry.target) and self._dialect.top:
            if self._prompt(entry, at) is not None:
                answer = answer or self._continue(entry, at, min(_FEW_TOKENS, len(entry.target) - at) if ahead else 1)
                if not answer.steps and answer.asked > 1:
                    answer = self._continue(entry, at, 1)
            # A server that takes only text may have cut it into other tokens.
            is_usable = answer and answer.prompt_tokens in (None, len(entry.prompt) + at)
            taken = on_target(entry, answer, self._wording, at) if answer and is_usable else {}
            steps |= taken
            at, answer = at + max(len(taken), 1), None
        return steps

    def _cache(self) -> None:
        """New tokens give a cold prefix with no flush. A branch then leaves only part of it to be used again."""
        pairs = self._heard.pairs["cache"] = []
        for _ in range(_FRESH_PROMPTS if self._dialect.top else 0):
            prompt = self._fresh(_FRESH_TOKENS)
            cold = self._ask(prompt, 4)
            pairs.append((cold, self._ask(prompt, 4)))
            self._ask(prompt[: 2 * len(prompt) // 3] + self._fresh(_FRESH_TOKENS // 3), 1)  # type: ignore[operator]
            pairs.append((cold, self._ask(prompt, 4)))

    def _concurrent(self) -> None:
        alone = list(self._heard.greedy.items())[:_FEW_PROMPTS]
        if not self._dialect.completes:
            raise Refused(404, _NO_COMPLETIONS)

        def again(name: str) -> Answer:
            return self._continue(self._golden[name], 0, min(_FEW_TOKENS, len(self._golden[name].target)))

        alone *= -(-AT_A_TIME // max(len(alone), 1))
        with ThreadPoolExecutor(AT_A_TIME) as pool:
            together = list(pool.map(again, (name for name, _ in alone)))
        self._heard.pairs["concurrent"] = [(first, second) for (_, first), second in zip(alone, together, strict=True)]

    def _streams(self) -> None:
        requests: list[Prompt | Messages] = [chat.messages for chat in self._wording.chats[:1]]
        if self._dialect.completes:
            requests.append(_TO_ECHO if self._wording.texts or not self._dialect.takes_ids else self._fresh(8))
        for request in requests:
            with contextlib.suppress(BrokenCharacter):
                self._heard.streams.append(self._whole_and_streamed(request))

    def _whole_and_streamed(self, request: Prompt | Messages) -> tuple[list[str], list[str]]:
        whole, streamed = list[str](), list[str]()
        while len(whole) < _STREAM_TRIES and not set(whole) & set(streamed):
            self._progress("")
            whole.append(self._dialect.text(request, 2 * _FEW_TOKENS, streamed=False).rstrip(UNREADABLE))
            streamed.append(self._dialect.text(request, 2 * _FEW_TOKENS, streamed=True).rstrip(UNREADABLE))
        return whole, streamed

    def _truncation(self) -> None:
        said, longest = self._heard.description, self._wording.longest
        if said.context and longest and said.context >= longest and said.cuts:
            return
        if why := self._dialect.why_no_long_prompt:
            raise Refused(200, why)
        unknown = min(_PAST_USUAL_CONTEXTS, (longest or _PAST_USUAL_CONTEXTS) - _PAST_THE_CONTEXT)
        length = said.context + _PAST_THE_CONTEXT if said.context else unknown
        if length > (_LONGEST_TO_REFUSE if said.cuts is False else _LONGEST_TO_CUT):
            return
        filler = self._golden.group("random")[0].target[:1] if said.takes_ids else " a"
        try:
            if (taken := self._ask(filler * length, 1).prompt_tokens) is None:
                raise Refused(200, "the server does not count a prompt's tokens")
        except Refused as refusal:
            if refusal.status == 200:
                raise
            taken = None
        except InternalError:  # a poor way to refuse, but no silent one
            taken = None
        self._heard.long_prompt = length, taken

    def _fresh(self, count: int) -> Prompt:
        """A prompt that no cache has. It is random on purpose, and is held only to the server's own answer."""
        words = {x: y for x, y in self._wording.pieces.items() if y[:1] == " " and y[1:].isalpha() and y.isascii()}
        if self._dialect.takes_ids:
            drawn = [token for entry in self._golden.group("random") for token in entry.target]
            return random.choices(list(words) or drawn, k=count)
        return "".join(random.choices(list(words.values()) or [" a", " the", " of", " in"], k=count))

    def _prompt(self, entry: Entry, step: int) -> Prompt | None:
        """None where the server cannot be given it."""
        context = self._heard.description.context
        if not self._dialect.completes or (context and len(entry.prompt) + len(entry.target) + _FEW_TOKENS > context):
            return None
        if self._dialect.takes_ids:
            return entry.prompt + entry.target[:step]
        spelling = self._wording.spellings.get(entry.name)
        return spelling.before(step) if spelling else None

    def _continue(self, entry: Entry, step: int, tokens: int, *, neutral: bool = True) -> Answer:
        prompt = self._prompt(entry, step)
        assert prompt is not None
        return self._complete(prompt, tokens, neutral=neutral)

    def _ask(self, prompt: Prompt, tokens: int) -> Answer:
        """As a completion, or else as a conversation."""
        if self._dialect.completes or not isinstance(prompt, str):
            return self._complete(prompt, tokens)
        return self._dialect.chat(as_chat(prompt), tokens)

    def _complete(self, prompt: Prompt, tokens: int, *, neutral: bool = True) -> Answer:
        if not self._dialect.completes:
            raise Refused(404, _NO_COMPLETIONS)
        self._progress("")
        try:
            return self._dialect.complete(prompt, tokens, neutral=neutral)
        except BrokenCharacter:
            self._heard.unsent += 1
            return Answer(text=None, steps=[], asked=tokens, generated=None, prompt_tokens=None, stopped=False)


def on_target(entry: Entry, answer: Answer, wording: Wording, first: int = 0) -> dict[int, Step]:
    """The answer's steps that had the entry's own tokens before them."""
    steps = {}
    for at, (step, wanted) in enumerate(zip(answer.steps, entry.target[first:], strict=False), first):
        if not step.top:
            break
        steps[at] = step
        if step.token != wanted and (step.token != wording.pieces.get(wanted) or UNREADABLE in wording.piece(wanted)):
            break
    return steps
