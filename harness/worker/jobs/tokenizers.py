"""Compares a tokenizer with the reference's, under this environment's libraries."""

import pkgutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from harness.tokenizer.comparison import Difference, compare_tokenizers
from harness.wire.jobs import CompareTokenizers
from harness.wire.messages import Context


def run(context: Context, job: CompareTokenizers) -> tuple[list[Difference], list[dict[str, Any]]]:
    context.progress("tokenizing")
    tokenizer = pkgutil.resolve_name(job.tokenizer.opener)(Path(job.tokenizer.path))
    differences, items = compare_tokenizers(tokenizer, job, context.progress)
    return differences, list(map(asdict, items))
