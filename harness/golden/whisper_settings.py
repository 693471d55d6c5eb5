"""What a Whisper model keeps beside its weights, in a form in which two engines' can be compared."""

from collections.abc import Sequence
from typing import Any

from harness.support.files import digest

END, NO_TIMESTAMPS = "<|endoftext|>", "<|notimestamps|>"
LATEST_FIRST_TIMESTAMP = 50  # one second: both libraries' default


def comparable(
    vocabulary: Sequence[str],
    *,
    tokenizer: Sequence[str] | None,
    mels: int,
    languages: Sequence[int] | None,
    alignment_heads: Sequence[Sequence[int]] | None,
    suppressed: Sequence[int],
    suppressed_first: Sequence[int],
) -> dict[str, Any]:
    """Whisper's settings in one form for both sides. One that is given as None is unknown, and is left out."""
    if END not in vocabulary or NO_TIMESTAMPS not in vocabulary:
        return {}  # the audit of the vocabulary says so
    settings = {
        # Older tokenizers lack the timestamps, which come last.
        "tokenizer": tokenizer and digest(list(tokenizer[: vocabulary.index(NO_TIMESTAMPS) + 1]))[:10],
        "mel count": mels,
        "language ids": None if languages is None else sorted(languages),
        "alignment heads": None if alignment_heads is None else sorted(map(list, alignment_heads)),
        # faster-whisper adds the task tokens to this list itself, so only words count.
        "suppressed tokens": sorted(token for token in set(suppressed) if token < vocabulary.index(END)),
        "tokens suppressed at the start": sorted(suppressed_first),
    }
    return {name: value for name, value in settings.items() if value is not None}
