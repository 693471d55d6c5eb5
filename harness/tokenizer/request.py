"""What a tokenizer is compared on."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from harness.core.inputs import Prompt

_KNOWS_A_SCRIPT = 0.01  # of a vocabulary's tokens

# Pre-tokenizers differ in how they cut digits, spaces, contractions and scripts.
AWKWARD = (
    *("1 22 333 4444 55555 666666 1234567890", "3.14159, -0.5 and 1,000,000", "2024-01-31T09:05:00Z", "x  1", "a1b22"),
    *("one  two   three    four", " leading", "trailing  ", "\ttab\t\tand\n\nlines\r\n", "end.\n\n\nNext", " \n "),
    *("I'm sure they'll say it's John's, WE'RE DONE", "don’t “quote” me — ever…"),
    "camelCaseWord HTTPServer snake_case",
    *("if (a[i] >= 0x1F) {\n    return -1;\n}", "https://example.org/a/b?c=1&d=%20", "!!!???...///###", "$5 (50%)"),
    *("Grüße aus Köln, señor", "Привет, мир", "Καλημέρα"),
    *("你好，世界。", "こんにちはカタカナ", "안녕하세요", "مرحبا بالعالم"),
    *("नमस्ते दुनिया", "สวัสดีครับ", "🙂 👍🏽 👨‍👩‍👧", "a\u00a0b ½ x² ٣٤٥"),
)


@dataclass(frozen=True, kw_only=True)
class TokenizerRequest:
    title: str  # what messages call the tokenizer
    reference: str
    fingerprint: str  # of the reference's tokenizer
    prompts: list[Prompt]
    recorded: list[list[int]]  # the prompts' ids in the golden
    languages: tuple[str | None, str | None]  # of the source, and of the target
    end_ids: list[int]
    tokens: int  # how many the model has: converters drop those past it
    longest: int  # the most tokens that the model takes
    generates: bool  # its output is decoded to text
    has_token_types: bool  # the model reads them
    has_rules_of_its_base: bool = False  # as --tokenizer or an adapter names that


def has_marks(text: str) -> bool:
    """Whether it has a combining mark, or Hangul, whole or in its letters. Engines cut those differently."""
    return any(unicodedata.category(x) == "Mn" or "가" <= x <= "힣" or "\u1100" <= x <= "\u11ff" for x in text)


def lacks_marks(vocabulary: Sequence[str]) -> bool:
    """Whether a vocabulary is not made for such text."""
    return sum(map(has_marks, vocabulary)) < _KNOWS_A_SCRIPT * len(vocabulary)
