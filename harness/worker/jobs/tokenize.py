"""Tokenizes a case's prompts under this environment's transformers."""

from harness.worker.job import Context
from harness.worker.tokenizing import Prompt, load_tokenizer, tokenize


def run(
    context: Context, *, path: str, prompts: list[Prompt], source: str | None, target: str | None
) -> list[list[int]]:
    return tokenize(load_tokenizer(path), prompts, source, target)
