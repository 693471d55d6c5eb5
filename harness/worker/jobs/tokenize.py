"""Tokenizes a case's prompts under this environment's transformers."""

from harness.jobs import Tokenize
from harness.messages import Context
from harness.worker.jobs import runs
from harness.worker.tokenizing import load_tokenizer, tokenize


@runs(Tokenize)
def run(context: Context, job: Tokenize) -> list[list[int]]:
    return tokenize(load_tokenizer(job.path), job.prompts, job.source, job.target)
