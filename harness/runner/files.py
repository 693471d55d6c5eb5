"""All that a variant's files show: its tokenizer, its weights, and each item of the artifact and the reference."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness import registry
from harness.artifact import Artifact
from harness.compare.audit import audit
from harness.compare.inventory import Item, Standing, harmless
from harness.compare.judge import Judgement, judge_files
from harness.compare.verdict import Finding, Link
from harness.inventory.reference import reference_items
from harness.runner.environments import Libraries, base_environment
from harness.runner.inspection import Inspection, inspect
from harness.runner.prepare import Prepared
from harness.runner.reference import Reference
from harness.runner.targets import Target
from harness.runner.tokenizers import check_tokenizers
from harness.support.errors import HarnessError
from harness.trace.declared import Declared
from harness.trace.trace import trace_of
from harness.weights.calibrated import items_of_grids
from harness.weights.unpaired import items_of


@dataclass(frozen=True)
class Examined:
    inspection: Inspection
    findings: list[Finding]
    items: list[Item]
    audit: list[Finding]  # as far as the files allow it. A run audits what the engine has loaded.
    stored: Sequence[str]

    def judged(self, why_not_run: str) -> Judgement:
        return judge_files([*self.audit, *self.findings], self.items, why_not_run)

    def without_doubts(self) -> "Examined":
        findings = [x for x in self.findings if not x.may_be_a_layout]
        return replace(self, findings=findings, items=[x for x in self.items if x.standing is not Standing.SUSPECT])

    @property
    def has_doubts(self) -> bool:
        """Whether right output in float32 would overrule some of it."""
        return any(x.may_be_a_layout for x in self.findings) or any(x.standing is Standing.SUSPECT for x in self.items)


async def examine(prepared: Prepared, target: Target, artifact: Artifact, libraries: Libraries) -> Examined:
    reference, golden, runtime = prepared.reference, await prepared.recorded(), libraries.for_running(target.variant)
    converter = target.environment(libraries)
    (findings, of_tokenizers), inspection = await asyncio.gather(
        check_tokenizers(reference, golden, artifact, converter=converter, runtime=runtime),
        inspect(prepared, artifact, runtime),
    )
    originals = await _folder_at_hand(reference) if target.has_own_files else None
    declared = golden.declared or (await reference.declared(originals) if originals else Declared())
    declared = replace(declared, tokenizer_ends=sorted(set(golden.facts.end_ids) - declared.end_ids))
    items = await asyncio.to_thread(lambda: list(artifact.items(declared, originals)))
    if reference.seeded:
        items = [
            harmless(x.name, "a seeded model knows no words") if Link.TOKENIZER in x.probes[:1] else x for x in items
        ]
    if inspection.finding:
        items += [*items_of(inspection.tensors), *items_of_grids(inspection.tensors)]
    same_code = target.variant.backend == registry.REFERENCE
    items += [*of_tokenizers, *reference_items(golden.facts, declared, items, same_code=same_code)]
    contents = artifact.contents()
    audited = audit(trace_of(contents, {}, inspection.non_finite, golden), golden) if contents else []
    findings += filter(None, [inspection.finding])
    return Examined(inspection, findings, items, audited, contents.stored if contents else ())


async def _folder_at_hand(reference: Reference) -> Path | None:
    """A golden and an artifact are enough to run, so nothing is downloaded for this."""
    if not reference.seeded:
        return reference.path
    with contextlib.suppress(HarnessError):
        return await reference.folder() if base_environment().versions.get("transformers") else None
    return None
