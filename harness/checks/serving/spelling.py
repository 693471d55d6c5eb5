"""Writes ids as text and text as ids with the reference's tokenizer, for the parts that servers are held to."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.checks.serving.texts import Rendering, RequestTexts, Sample, Spelling
from harness.core.inputs import Conversation
from harness.golden.golden import Entry
from harness.instances.server.answers import UNREADABLE
from harness.tokenizer.comparison import as_trained
from harness.tokenizer.conversations import has_a_default_date, written
from harness.tokenizer.dates import DAYS, FIXED_DAY, Dated, around_the_dates, written_on


class Speller:
    def __init__(self, path: str, tokenizer: Any) -> None:
        self.tokenizer, self.encode = tokenizer, as_trained(Path(path), tokenizer)
        self.adds_start = self.encode("a", add_special_tokens=True)[0] == tokenizer.bos_token_id
        self.added = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        self._anchor = self.encode("a", add_special_tokens=False)  # alone, a token can lose its leading space
        self._before = len(self.text(self._anchor))
        self._extra: dict[str, NDArray[np.int8]] = {}

    def text(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def inner_text(self, ids: Sequence[int]) -> str:
        """The text of ids that follow others."""
        return self.text([*self._anchor, *ids])[self._before :]

    def inner_ids(self, text: str) -> list[int]:
        """The ids of a text that follows another. Some tokenizers put a space before a text, or after a marker."""
        for before in ("", "\n"):
            ids = self.encode(before + text, add_special_tokens=False)
            if self.inner_text(ids := ids[len(self.encode(before, add_special_tokens=False)) :]) == text:
                break
        return ids

    def sample(self, text: str, *, add_special_tokens: bool) -> Sample:
        ids = list(self.tokenizer(text, add_special_tokens=add_special_tokens).input_ids)
        trained = self.encode(text, add_special_tokens=add_special_tokens)
        return Sample(text, [ids] if ids == trained else [ids, trained])

    def rendering(self, entry: str, conversation: Conversation) -> Rendering | None:
        """None where the template refuses the conversation."""
        if (today := written(self.tokenizer, conversation)) is None:
            return None
        sample = self.sample(today, add_special_tokens=False)
        if (marked := written(self.tokenizer, conversation, marks_dates=True)) == today:
            return Rendering(entry, conversation.messages, sample, None)
        # A template that computes with the date's text cannot be written for another day from its marks.
        is_plain = marked and (written_on(FIXED_DAY, marked) == today or has_a_default_date(self.tokenizer))
        dated = Dated(marked, self._extra_tokens(around_the_dates(marked))) if marked and is_plain else None
        return Rendering(
            entry, conversation.messages, sample, self.sample(marked or "", add_special_tokens=False), dated
        )

    def with_entries(self, texts: RequestTexts, entries: Sequence[Entry], more: Iterable[int] = ()) -> RequestTexts:
        """The texts, with the entries as text, and with the text of each id that they or `more` name."""
        named = set(more).union(*(x.target for x in entries), *(x.ids.ravel().tolist() for x in entries))
        spellings = {entry.name: self._spelling(entry) for entry in entries if entry.group not in ("random", "long")}
        return replace(
            texts,
            spellings=texts.spellings | spellings,
            pieces=texts.pieces | {token: self.inner_text([token]) for token in sorted(named)},
            added=sorted({*texts.added, *(named & self.added)}),
        )

    def _extra_tokens(self, marked: str) -> NDArray[np.int8]:
        if marked not in self._extra:
            texts = [written_on(FIXED_DAY + timedelta(days), marked) for days in range(DAYS)]
            counts = np.array([len(self.encode(text, add_special_tokens=False)) for text in texts])
            self._extra[marked] = np.array(counts - counts[0], np.int8)
        return self._extra[marked]

    def _spelling(self, entry: Entry) -> Spelling:
        """A server adds the BOS token to a text, so that is left out of it."""
        first = self.adds_start and entry.prompt[0] == self.tokenizer.bos_token_id
        ids = [entry.prompt + entry.target[:step] for step in range(len(entry.target) + 1)]
        texts = [self.text(each[first:]).rstrip(UNREADABLE) for each in ids]
        is_exact = [
            bool(text) and texts[-1].startswith(text) and self.sample(text, add_special_tokens=True).ids == [each]
            for text, each in zip(texts, ids, strict=True)
        ]
        return Spelling(texts[-1], list(map(len, texts)), is_exact[:-1])
