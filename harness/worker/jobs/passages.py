"""Runs the reference over a user's text."""

from pathlib import Path

from harness.probes.client import client_for
from harness.reference import architecture
from harness.reference.model import load_reference
from harness.support.errors import HarnessError
from harness.tokenizer.tokenizing import load_tokenizer
from harness.trace import passages
from harness.trace.golden import load_golden
from harness.wire.jobs import RecordPassages
from harness.wire.messages import Context

_FEWEST_TOKENS = 16


def run(context: Context, job: RecordPassages) -> None:
    golden, tokenizer = load_golden(Path(job.golden)), load_tokenizer(job.path)
    tokens = tokenizer(job.text, add_special_tokens=False, verbose=False).input_ids
    if len(tokens) < _FEWEST_TOKENS:
        raise HarnessError(f"The text has {len(tokens)} tokens, too few to measure on. Give some thousands.")
    if max(tokens) >= golden.facts.width:
        raise HarnessError(f"The text has token {max(tokens):,}, and the model has {golden.facts.width:,} outputs.")
    start = tokenizer.bos_token_id if tokenizer("a").input_ids[0] == tokenizer.bos_token_id else None
    reference = load_reference(job.path, golden.facts, context, streamed=job.streamed)
    length = min(passages.LENGTH, architecture.max_length(reference.config) or passages.LENGTH)
    inputs, recorded = passages.cut(tokens if start is None else [start, *tokens], length, start), []
    for item, logits in client_for(reference, golden).by_group(inputs):
        recorded.append(passages.passage_of(item, logits[:, : golden.facts.width]))
        context.share_done(len(recorded) / len(inputs))
    passages.save_passages(recorded, context.folder / "passages.safetensors")
