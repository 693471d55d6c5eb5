"""Reads an encoder's head, and what the reference makes of the prompts with it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.probes.client import client_for
from harness.reference.head import read_head
from harness.reference.model import load_reference
from harness.trace.golden import load_golden
from harness.trace.head import pool, save_head
from harness.wire.jobs import FindHead
from harness.wire.messages import Context


def run(context: Context, job: FindHead) -> None:
    golden = load_golden(Path(job.golden))
    if head := read_head(job.path, golden.facts.head):
        reference = load_reference(job.path, replace(golden.facts, head_outputs=0), context, streamed=job.streamed)
        answers = client_for(reference, golden, lambda: context.progress("pooling")).by_group(golden.group("text"))
        head = replace(head, expected=head.apply(np.array([pool(states) for _, states in answers])))
    save_head(head, context.folder / "head.safetensors")
