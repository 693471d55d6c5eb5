"""What a golden holds for servers: conversations, texts that end, and every input as text."""

import itertools
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.checks.serving.texts import (
    CHAT,
    ENDING,
    FIRST,
    LONG_TEXT,
    LONGER_TOOLS,
    PROSE,
    TOOL,
    Rendering,
    RequestTexts,
    Sample,
    Spelling,
)
from harness.core.inputs import Prompt
from harness.golden.golden import Entry, Input
from harness.instances.server.answers import UNREADABLE, Messages
from harness.reference.recorder import Recorder
from harness.reference.recording.inputs import InputBuilder
from harness.tokenizer.comparison import as_trained
from harness.tokenizer.dates import DAYS, FIXED_DAY, Dated, around_the_dates, written_on
from harness.tokenizer.request import AWKWARD
from harness.tokenizer.tokenizing import render

_SYSTEM = {"role": "system", "content": "Answer briefly."}
_USER = {"role": "user", "content": "What is the capital of France?"}
_ANSWER = {"role": "assistant", "content": "The capital of France is Paris."}
_AGAIN = {"role": "user", "content": "And that of Italy?"}
_CONVERSATIONS = [[_USER], [_SYSTEM, _USER], [_USER, _ANSWER, _AGAIN]]
_LONG = [
    {"role": ("user", "assistant")[n % 2], "content": f"Say {n}."} for n in range(41)
]  # a server may forget its start
_MOST_OWN_CONVERSATIONS = 8  # the others reach the model as ids, like any prompt
_FIRST_TOKENS = 8
_STORY = (
    "The harbour town of Velmar lies where the river Oss meets the sea. Its oldest building is the lighthouse, which "
    "Marta Ilves designed in 1871 after a storm sank nine fishing boats. The lighthouse is 42 metres tall, and its "
    "lamp can be seen from the island of Korr. Every spring the town holds a market on the north pier, where farmers "
    "sell cheese, honey and wool. The mayor, Tomas Brandt, opened a new library last year, next to the railway "
    "station. It has twelve thousand books, a reading room for children, and a map of the coast drawn by hand. Most "
    "visitors arrive by train in the morning, walk along the river to the old bridge, and take the ferry to the island "
    "in the afternoon. In winter the ferry runs only on Sundays, because the wind is too strong. The school has four "
    "teachers and ninety pupils, who learn to sail before they learn to drive. The baker, Ines Falk, is known for a "
    "dark bread with seeds, which she bakes before dawn."
)
_SUMMARY = (
    " To sum up: the town of Velmar lies on the river Oss. Its lighthouse was designed by Marta Ilves in 1871, and is "
    "42 metres tall. The market is held on the north pier, and the mayor, Tomas Brandt, opened the library. The ferry "
    "goes to the island of Korr, and the baker is Ines Falk."
)
_NEW_TOKENS = {CHAT: 16, ENDING: 4, LONG_TEXT: 16}
_SPARE = 16  # tokens: cutting a text anew can merge some


def record_texts(reference: Recorder) -> RequestTexts:
    """Adds the inputs that only servers are asked, and spells every input as text."""
    golden, recording = reference.golden, reference.recording
    if golden.is_seeded:
        return RequestTexts()
    served = _TextRecording(reference.path, recording.tokenizer, recording.source, reference.inputs.prompts)
    inputs = []
    for group, items in itertools.groupby(served.to_continue(golden.group("long")), key=lambda item: item.group):
        inputs += reference.continued(list(items), _NEW_TOKENS[group])
    reference.add(inputs + served.first_tokens() + served.prose())
    return served.texts(reference.golden.entries, golden.facts.end_ids)


class _TextRecording:
    def __init__(self, path: str, tokenizer: Any, source: InputBuilder, prompts: Sequence[Prompt]) -> None:
        self._tokenizer, self._source, self._encode = tokenizer, source, as_trained(Path(path), tokenizer)
        self._start = tokenizer.bos_token_id
        own = [(f"prompt {n}", x) for n, x in enumerate(prompts, 1) if isinstance(x, list)][:_MOST_OWN_CONVERSATIONS]
        built_in = [(f"conversation {n}", messages) for n, messages in enumerate(_CONVERSATIONS, 1)]
        self._chats = [
            chat for name, messages in [*built_in, *own, ("", _LONG)] if (chat := self._rendering(name, messages))
        ]

    def to_continue(self, long: Sequence[Input]) -> list[Input]:
        """The inputs whose target is the reference's greedy output."""
        inputs = [
            Input(name=chat.entry, group=CHAT, prompt=chat.today.ids[0], text=chat.messages[-1]["content"])
            for chat in self._chats
            if chat.entry.startswith("conversation")
        ]
        # After a whole answer a chat model ends, even one that would think for long before its own.
        finished = (self._rendered([*start, _USER, _ANSWER], answering=False) for start in ([_SYSTEM], []))
        whole, cut, _ = next(filter(None, finished), "").rpartition(_ANSWER["content"])
        if cut:
            ids = self._encode(whole + cut, add_special_tokens=False)
            inputs.append(Input(name="a finished answer", group=ENDING, prompt=ids, text=cut))
        # Random ids do not survive being written as text and cut again. Those of such a text do.
        for item in long:
            drawn = self._source.draw(f"{item.name}/text", 2 * len(item.prompt) + _SPARE)
            ids = self._encode(self._tokenizer.decode(drawn).replace(UNREADABLE, ""), add_special_tokens=True)
            inputs.append(Input(name=f"{item.name}, as text", group=LONG_TEXT, prompt=ids[: len(item.prompt)]))
        return inputs

    def first_tokens(self) -> list[Input]:
        """Prompts of one token, whose attention has nothing to choose from."""
        drawn = self._source.draw("first", 4 * _FIRST_TOKENS)
        drawn.sort(key=lambda token: self._encode(self._text([token]), add_special_tokens=False) != [token])
        return [
            Input(name=f"first token {n}", group=FIRST, prompt=[token], target=[token])
            for n, token in enumerate(drawn[:_FIRST_TOKENS], 1)
        ]

    def prose(self) -> list[Input]:
        """A text, and a summary that has to look far back into it. That is where a fault of RoPE shows most."""
        prompt, whole = (self._encode(text, add_special_tokens=True) for text in (_STORY, _STORY + _SUMMARY))
        fits = len(whole) <= (self._source.longest or len(whole))
        return (
            [Input(name="a summary", group=PROSE, prompt=whole[: len(prompt)], target=whole[len(prompt) :])]
            if fits
            else []
        )

    def texts(self, entries: Sequence[Entry], end_ids: Sequence[int]) -> RequestTexts:
        texts = [self._sample(text, add_special_tokens=True) for text in AWKWARD]
        named = {token for sample in (*texts, *(chat.today for chat in self._chats)) for token in sample.ids[0]}
        named.update(end_ids, *(x.target for x in entries), *(x.ids.ravel().tolist() for x in entries))
        # Alone, a token can lose the space that it starts with.
        anchor = self._encode("a", add_special_tokens=False)
        before, with_a_tool = len(self._text(anchor)), self._rendered([_USER], tools=[TOOL]) or ""
        return RequestTexts(
            texts=texts,
            chats=self._chats,
            spellings={entry.name: self._spelling(entry) for entry in entries if entry.group not in ("random", "long")},
            pieces={token: self._text([*anchor, token])[before:] for token in sorted(named)},
            added=sorted(named & {*self._tokenizer.all_special_ids, *self._tokenizer.get_added_vocab().values()}),
            start_token=self._tokenizer.bos_token or "",
            adds_start=self._encode("a", add_special_tokens=True)[0] == self._start,
            longest=self._source.longest,
            template=self._tokenizer.get_chat_template() if self._chats else "",
            writes_tools="look_up_capital" in with_a_tool,
            writes_of_tools=[
                part
                for part, tools in LONGER_TOOLS.items()
                if len(self._rendered([_USER], tools=tools) or "") > len(with_a_tool)
            ],
        )

    def _sample(self, text: str, *, add_special_tokens: bool) -> Sample:
        ids = list(self._tokenizer(text, add_special_tokens=add_special_tokens).input_ids)
        trained = self._encode(text, add_special_tokens=add_special_tokens)
        return Sample(text, [ids] if ids == trained else [ids, trained])

    def _rendering(self, entry: str, messages: Messages) -> Rendering | None:
        if (today := self._rendered(messages)) is None:
            return None
        sample, marked = self._sample(today, add_special_tokens=False), self._rendered(messages, marks_dates=True)
        if marked == today:
            return Rendering(entry, messages, sample, None)
        # A template that computes with the date's text cannot be written for another day from its marks.
        is_plain = marked and written_on(FIXED_DAY, marked) == today
        dated = Dated(marked, self._extra_tokens(around_the_dates(marked))) if marked and is_plain else None
        return Rendering(entry, messages, sample, self._sample(marked or "", add_special_tokens=False), dated)

    def _extra_tokens(self, marked: str) -> NDArray[np.int8]:
        texts = [written_on(FIXED_DAY + timedelta(days), marked) for days in range(DAYS)]
        counts = np.array([len(self._encode(text, add_special_tokens=False)) for text in texts])
        return np.array(counts - counts[0], np.int8)

    def _rendered(self, messages: Messages, *, answering: bool = True, **options: Any) -> str | None:
        try:
            return render(self._tokenizer, messages, add_generation_prompt=answering, **options)
        except Exception:  # there is no template, or it refuses a system message
            return None

    def _spelling(self, entry: Entry) -> Spelling:
        """A server adds the BOS token to a text, so that is left out of it."""
        adds_start = entry.prompt[0] == self._start == self._encode("a", add_special_tokens=True)[0]
        ids = [entry.prompt + entry.target[:step] for step in range(len(entry.target) + 1)]
        texts = [self._text(each[adds_start:]).rstrip(UNREADABLE) for each in ids]
        is_exact = [
            bool(text) and texts[-1].startswith(text) and self._sample(text, add_special_tokens=True).ids == [each]
            for text, each in zip(texts, ids, strict=True)
        ]
        return Spelling(texts[-1], list(map(len, texts)), is_exact[:-1])

    def _text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))
