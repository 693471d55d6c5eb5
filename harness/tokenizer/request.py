"""What a tokenizer is compared on."""

from dataclasses import dataclass

from harness.core.inputs import Prompt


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
