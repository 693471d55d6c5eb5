"""Reads what the reference declares, for a golden of a format that does not have it."""

from pathlib import Path

from harness.reference.declared import declared_by
from harness.trace.declared import Declared
from harness.wire.jobs import ReadDeclared
from harness.wire.messages import Context


def run(context: Context, job: ReadDeclared) -> Declared:
    return declared_by(Path(job.path))
