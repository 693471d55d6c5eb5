"""Tokenizes a case's prompts under this environment's transformers."""

from harness.tokenizer.tokenizing import load_tokenizer, tokenize
from harness.wire.jobs import Tokenize
from harness.wire.messages import Context
from harness.worker.jobs import runs


@runs(Tokenize)
def run(context: Context, job: Tokenize) -> list[list[int]]:
    return tokenize(load_tokenizer(job.path), job.prompts, job.source, job.target)
