"""Compares a tokenizer with the reference's, under this environment's libraries."""

import pkgutil
from pathlib import Path

from harness.tokenizer.comparison import Difference, compare_tokenizers
from harness.wire.jobs import CompareTokenizers
from harness.wire.messages import Context


def run(context: Context, job: CompareTokenizers) -> list[Difference]:
    context.progress("tokenizing")
    tokenizer = pkgutil.resolve_name(job.tokenizer.opener)(Path(job.tokenizer.path))
    return compare_tokenizers(tokenizer, job, context.progress)
