"""The tokenizer probe: whether text becomes the reference's ids where a variant runs."""

from dataclasses import replace
from pathlib import Path

from harness.cluster.task import Environment
from harness.compare.audit import compare_tokenized
from harness.compare.verdict import FaultKind, Finding, SkipCause, Verdict, skipped
from harness.engine import Engine
from harness.runner.environments import base_environment
from harness.runner.reference import Reference
from harness.support import cache
from harness.support.files import digest, read_json, stamp, write_json
from harness.trace.golden import Golden
from harness.wire import jobs
from harness.wire.messages import Failure, FailureKind

_COPIED = "harness.tokenizer.base:CopiedTokenizer"
_NO_REFERENCE = skipped("tokenizer", SkipCause.MACHINE, "it takes transformers, and the reference's tokenizer")


async def of_prompts(reference: Reference, golden: Golden, environment: Environment, own: Path | None) -> list[Finding]:
    """The prompts through a variant's `own` tokenizer, or under another transformers than the golden's."""
    version, case = environment.versions.get("transformers"), reference.case
    recorded = golden.provenance.versions.get("transformers")
    layers = [Path(overlay).name for overlay in environment.overlays if "tokenizers" in Path(overlay).name]
    if reference.seeded or golden.facts.task == "speech" or (version == recorded and not layers and not own):
        return []
    if not version or not (path := own or reference.path):
        return [_NO_REFERENCE]
    job = jobs.Tokenize(path=str(path), prompts=case.prompts, source=case.source_language, target=case.target_language)
    files = stamp(sorted(own.iterdir())) if own else reference.fingerprint["tokenizer"]
    known = cache.entry(
        "tokens", digest([files, job.prompts, job.source, job.target, version, environment.python, layers])
    )
    tokenizer = "the variant's own tokenizer" if own else f"transformers {version}"

    async def tokenize() -> list[Finding]:
        if not cache.has(known):
            task = replace(reference.task(job, "tokenizing"), environment=environment)
            async with reference.pool.run(task) as outcome:
                if outcome.failure:
                    return [_crashed(tokenizer, outcome.failure)]
                environment.confirm(outcome.versions)
                write_json(known, outcome.values[0])
        return [compare_tokenized(golden, read_json(known), tokenizer)]

    return await reference.once(str(known), tokenize)


async def of_artifact(reference: Reference, engine: Engine, path: Path, runtime: Environment) -> list[Finding]:
    """The artifact's own tokenizer and chat template, on awkward text and on the prompts."""
    if reference.seeded:
        return []  # it knows no words
    if not reference.path:
        return [_NO_REFERENCE]
    prompts = reference.case.prompts
    reader = engine.own_tokenizer or _COPIED
    job = jobs.CompareTokenizers(reader=reader, artifact=str(path), path=str(reference.path), prompts=prompts)
    known = cache.entry(
        "tokens", digest([stamp(engine.files(path)), reference.fingerprint["tokenizer"], prompts, vars(runtime)])
    )

    async def compare() -> list[Finding]:
        if not cache.has(known):
            environment = replace(base_environment(), variables=runtime.variables)
            async with reference.pool.run(
                replace(reference.task(job, "tokenizing"), environment=environment)
            ) as outcome:
                if outcome.failure and outcome.failure.kind is FailureKind.UNSUPPORTED:
                    return [skipped("tokenizer", SkipCause.ENGINE, outcome.failure.reason)]
                if outcome.failure:
                    return [_crashed("the artifact's own tokenizer", outcome.failure)]
                write_json(known, outcome.values[0])
        wrong = [
            Finding("tokenizer", Verdict.MISMATCH, reason, where, kind=FaultKind.FILES)
            for reason, where in read_json(known)
        ]
        return wrong or [Finding("tokenizer", Verdict.PASS, "the artifact's own gives the reference's ids")]

    return await reference.once(str(known), compare)


def _crashed(tokenizer: str, failure: Failure) -> Finding:
    reason = f"with {tokenizer}: {failure.reason.rstrip('.')}"
    return Finding("tokenizer", Verdict.CRASH, reason, kind=FaultKind.FILES)
