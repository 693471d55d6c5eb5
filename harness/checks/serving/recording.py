"""What a golden holds for servers: conversations, texts that end, and every input as text."""

import itertools
from collections.abc import Sequence
from typing import Any

from harness.checks.serving.spelling import Speller
from harness.checks.serving.texts import (
    CHAT,
    ENDING,
    FIRST,
    LONG_TEXT,
    LONGER_TOOLS,
    PROSE,
    STORY,
    TOOL,
    RequestTexts,
    asked_for_numbers,
)
from harness.core.inputs import Conversation, Prompt
from harness.golden.golden import Entry, Input
from harness.instances.server.answers import UNREADABLE, Messages
from harness.reference.recorder import Recorder
from harness.reference.recording.inputs import InputBuilder
from harness.tokenizer.conversations import written
from harness.tokenizer.request import AWKWARD

_SYSTEM = {"role": "system", "content": "Answer briefly."}
_USER = {"role": "user", "content": "What is the capital of France?"}
_ANSWER = {"role": "assistant", "content": "The capital of France is Paris."}
_AGAIN = {"role": "user", "content": "And that of Italy?"}
_CONVERSATIONS = [[_USER], [_SYSTEM, _USER], [_USER, _ANSWER, _AGAIN]]
_LONG = [
    {"role": ("user", "assistant")[n % 2], "content": f"Say {n}."} for n in range(41)
]  # a server may forget its start
_FIRST_TOKENS = 8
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
        self._tokenizer, self._source, self._speller = tokenizer, source, Speller(path, tokenizer)
        self._encode = self._speller.encode
        built_in = [(f"conversation {n}", Conversation(messages)) for n, messages in enumerate(_CONVERSATIONS, 1)]
        asked = [*built_in, *asked_for_numbers(prompts).items(), ("", Conversation(_LONG))]
        self._chats = [chat for name, conversation in asked if (chat := self._speller.rendering(name, conversation))]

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
        drawn.sort(key=lambda token: self._encode(self._speller.text([token]), add_special_tokens=False) != [token])
        return [
            Input(name=f"first token {n}", group=FIRST, prompt=[token], target=[token])
            for n, token in enumerate(drawn[:_FIRST_TOKENS], 1)
        ]

    def prose(self) -> list[Input]:
        """A text, and a summary that has to look far back into it. That is where a fault of RoPE shows most."""
        prompt, whole = (self._encode(text, add_special_tokens=True) for text in (STORY, STORY + _SUMMARY))
        fits = len(whole) <= (self._source.longest or len(whole))
        return (
            [Input(name="a summary", group=PROSE, prompt=whole[: len(prompt)], target=whole[len(prompt) :])]
            if fits
            else []
        )

    def texts(self, entries: Sequence[Entry], end_ids: Sequence[int]) -> RequestTexts:
        samples = [self._speller.sample(text, add_special_tokens=True) for text in AWKWARD]
        named = {token for sample in (*samples, *(chat.today for chat in self._chats)) for token in sample.ids[0]}
        with_a_tool = self._rendered([_USER], tools=[TOOL]) or ""
        texts = RequestTexts(
            texts=samples,
            chats=self._chats,
            start_token=self._tokenizer.bos_token or "",
            adds_start=self._speller.adds_start,
            longest=self._source.longest,
            template=self._tokenizer.get_chat_template() if self._chats else "",
            writes_tools="look_up_capital" in with_a_tool,
            writes_of_tools=[
                part
                for part, tools in LONGER_TOOLS.items()
                if len(self._rendered([_USER], tools=tools) or "") > len(with_a_tool)
            ],
        )
        return self._speller.with_entries(texts, entries, {*named, *end_ids})

    def _rendered(self, messages: Messages, *, answering: bool = True, **options: Any) -> str | None:
        return written(self._tokenizer, Conversation(messages, options), answering=answering)
