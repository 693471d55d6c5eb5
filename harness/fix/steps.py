"""The step that corrects an artifact."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path

from harness.artifact import open_address
from harness.core.roundings import Address
from harness.core.step import Context, step
from harness.fix.fixer import Change, Diagnosis, Fixer


@dataclass(frozen=True)
class Corrected:
    changes: list[Change]
    path: Path | None = None  # to check, where a copy was written


@step
def correct(
    context: Context, fixer: str, artifact: Address, diagnosis: Diagnosis, destination: Path | None, *, links: bool
) -> Corrected:
    """Works out the changes. It writes a copy to the `destination`, unless that would fail just the same."""
    context.progress("correcting")
    found: Fixer = pkgutil.resolve_name(fixer)(open_address(artifact), diagnosis, context.folder)
    context.progress("copying")
    is_wanted = found.changes or not diagnosis.has_failed
    return Corrected(found.changes, found.write(destination, links=links) if destination and is_wanted else None)
