"""What an engine adds to `harness fix`. A fixer runs in a worker, beside the reference's small files."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.artifact import Artifact
from harness.core.conclude.gaps import with_gaps_named
from harness.core.finding import Finding
from harness.golden.declared import Declared
from harness.golden.golden import Facts
from harness.inventory.settings import shown
from harness.tokenizer.request import TokenizerRequest


@dataclass(frozen=True)
class Change:
    """One correction. It names the cause only once the corrected copy has passed."""

    fault: str
    action: str
    result: str = ""  # what it was seen to do by itself, without running the model


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What the check has found, and what the reference says."""

    folder: Path  # the reference's
    facts: Facts
    declared: Declared
    texts: TokenizerRequest | None  # none for a seeded model, which knows no words
    has_failed: bool
    has_wrong_tokens: bool  # for a text or a conversation
    has_failed_audit: bool  # of its vocabulary and special tokens
    has_wrong_settings: bool
    has_wrong_numbers: bool  # so that a setting which only the output checks may be at fault too

    @cached_property
    def tokenizer(self) -> Any:
        from harness.tokenizer.tokenizing import load_tokenizer

        return load_tokenizer(str(self.folder))


class Fixer:
    """The constructor works out the `changes`. It writes nothing outside `scratch`."""

    def __init__(self, artifact: Artifact, diagnosis: Diagnosis, scratch: Path) -> None:
        self.changes: list[Change] = []

    def write(self, destination: Path, *, links: bool) -> Path:
        """Writes the copy, and returns the path to check. With `links`, unchanged files are only linked."""
        raise NotImplementedError


def setting_change(name: str, old: Any, new: Any, result: str = "") -> Change:
    """None stands for a setting that is not there."""
    if new is None:
        return Change(f"{name} is {_spelled(old)}, and the reference has no such setting", f"remove {name}", result)
    return Change(f"{name} is {_spelled(old)}, and should be {_spelled(new)}", f"set {name} to {_spelled(new)}", result)


def problems_in(items: Iterable[Finding]) -> list[str]:
    """The faults and the gaps among these items, in words."""
    return [
        f"{item.subject} {item.reason}" if item.verdict.is_fault else f"{item.subject}: {item.reason}"
        for item in with_gaps_named(list(items), ())
        if item.verdict.is_fault or item.gap
    ]


def _spelled(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else shown(value)
