"""The tokenizer link: whether text becomes the reference's ids where a variant runs."""

from dataclasses import asdict, replace
from pathlib import Path

from harness.artifact import THROUGH_TRANSFORMERS, Artifact
from harness.compare.inventory import Item, Standing
from harness.compare.verdict import FaultKind, Finding, Link, SkipCause, Verdict, skipped
from harness.install.environment import Environment
from harness.runner.environments import base_with_build
from harness.runner.reference import Reference
from harness.support import cache
from harness.support.files import read_json, stamp
from harness.trace.golden import Golden
from harness.wire.jobs import Address, CompareTokenizers
from harness.wire.messages import FailureKind

_NO_REFERENCE = "it takes transformers, and the reference's tokenizer"


async def check_tokenizers(
    reference: Reference, golden: Golden, artifact: Artifact, *, converter: Environment, runtime: Environment
) -> tuple[list[Finding], list[Item]]:
    findings, items, case = list[Finding](), list[Item](), reference.case
    for source in () if reference.seeded else artifact.tokenizers():  # a seeded model knows no words
        if source.opener != THROUGH_TRANSFORMERS:
            environment, original = base_with_build(runtime), reference.path
        elif golden.facts.task != "speech" and (source.path or _tokenizes_otherwise(converter, golden)):
            # With no reference here, the prompts' ids in the golden are still something to be held to.
            environment, original = converter, reference.path or source.path
        else:
            continue
        if not original or not (version := environment.versions.get("transformers")):
            findings.append(skipped("tokenizer", SkipCause.MACHINE, _NO_REFERENCE))
            continue
        job = CompareTokenizers(
            tokenizer=Address(source.opener, str(source.path or original)),
            title="its tokenizer" if source.path else f"transformers {version}",
            reference=str(original),
            prompts=case.prompts,
            recorded=[entry.prompt for entry in golden.group("text")],
            languages=(case.source_language, case.target_language),
            end_ids=golden.facts.end_ids,
            tokens=golden.facts.tokens,
        )
        found, listed = await _compare(reference, job, environment, stamp(artifact.files()) if source.path else "")
        findings += found
        items += listed if source.path and reference.path else []
    return [replace(finding, link=Link.TOKENIZER) for finding in findings], items


def _tokenizes_otherwise(environment: Environment, golden: Golden) -> bool:
    """Whether the reference's own tokenizer could give other ids here than it gave for the golden."""
    same_release = environment.versions.get("transformers") == golden.provenance.versions.get("transformers")
    return not same_release or any("tokenizers" in Path(overlay).name for overlay in environment.overlays)


async def _compare(
    reference: Reference, job: CompareTokenizers, environment: Environment, files: str
) -> tuple[list[Finding], list[Item]]:
    task = replace(reference.task(job, "tokenizing"), environment=environment)
    path = cache.result("tokens", asdict(task.job), files, reference.fingerprint.get("tokenizer"), environment.identity)
    failure = await reference.cached(path, task)
    if failure and failure.kind is FailureKind.UNSUPPORTED:
        return [skipped("tokenizer", SkipCause.ENGINE, failure.reason)], []
    if failure:
        reason = f"with {job.title}: {failure.reason.rstrip('.')}"
        return [Finding("tokenizer", Verdict.CRASH, reason, kind=FaultKind.FILES)], []
    differences, listed = read_json(path)
    items = [Item(**item | {"standing": Standing(item["standing"])}) for item in listed]
    wrong = [Finding("tokenizer", Verdict.MISMATCH, why, where, kind=FaultKind.FILES) for why, where in differences]
    return wrong or [Finding("tokenizer", Verdict.PASS, f"{job.title} gives the reference's ids")], items
