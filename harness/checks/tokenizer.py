"""The tokenizer link: whether text becomes the reference's ids where a variant runs."""

import pkgutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from harness.artifact import THROUGH_TRANSFORMERS, Artifact, TokenizerSource
from harness.backends.client import BackendClient
from harness.core.check import Evidence, FileCheck
from harness.core.failures import FailureKind, StepFailed
from harness.core.finding import (
    WITH_THE_REFERENCE,
    FaultKind,
    Finding,
    Link,
    Probe,
    Verdict,
    not_examined,
    out_of_scope,
)
from harness.core.roundings import Address
from harness.core.step import Context, step
from harness.golden.golden import Golden
from harness.inventory.settings import LONGEST
from harness.inventory.side_files import TOKENIZER_FILES
from harness.support.files import stamp
from harness.support.spelling import quoted
from harness.tokenizer.request import TokenizerRequest

if TYPE_CHECKING:
    from harness.install.environment import Environment
    from harness.sources.recorded import Files, Recorded
    from harness.sources.reference import Reference

TOKENIZER = Probe[None]("tokenizer")
_NO_REFERENCE = "comparing it needs the reference's tokenizer, and transformers to load that"


@dataclass(frozen=True)
class Tokenizers:
    """What was found of each tokenizer that the artifact's users have."""

    findings: list[Finding]


class Tokenizer(FileCheck):
    probes = (TOKENIZER,)
    link = Link.TOKENIZER

    async def ask(self, files: "Files") -> Tokenizers:
        knows_no_words = files.recorded.golden.is_seeded or files.recorded.golden.facts.image_shape
        sources = [] if knows_no_words else files.artifact.tokenizers()
        compare = _with_its_record if files.on_record else _compare
        return Tokenizers([finding for source in sources for finding in await compare(files, source)])

    def judge(self, evidence: Evidence) -> Iterator[Finding]:
        yield from (evidence.get(Tokenizers) or Tokenizers([])).findings


async def _with_its_record(files: "Files", source: TokenizerSource) -> list[Finding]:
    """The same file can still be cut differently by another release of its engine."""
    assert files.on_record
    texts, expected = files.on_record.texts, files.on_record.tokenized.get(source.opener)
    if expected is None:
        return await _compare(files, source)
    if not files.with_engine.versions.get("transformers"):
        return [not_examined(TOKENIZER.name, "it takes transformers", advice="Install transformers.")]
    try:
        actual = await tokenized(files.recorded.reference, source, files.artifact, texts, files.with_engine)
    except StepFailed as error:
        return [Finding(TOKENIZER.name, Verdict.CRASH, f"with its tokenizer: {error}", kind=FaultKind.FILES)]
    if not (changed := [text for text, own, due in zip(texts, actual, expected, strict=True) if own != due]):
        return [Finding(TOKENIZER.name, Verdict.PASS, "its tokenizer gives the recorded ids")]
    reason = f"its tokenizer gives other ids than when it was recorded, for {len(changed)} of {len(texts)} texts"
    where = f"One is {quoted(min(changed, key=len))}."
    return [Finding(TOKENIZER.name, Verdict.MISMATCH, reason, where, kind=FaultKind.FILES)]


async def tokenized(
    reference: "Reference", source: TokenizerSource, artifact: Artifact, texts: list[str], environment: "Environment"
) -> list[list[int]]:
    """The ids that one of an artifact's own tokenizers gives. Raises `StepFailed`."""
    job = encode_texts(Address(source.opener, str(source.path), stamp(artifact.files())), texts)
    return await reference.steps.run(reference.task(job, "tokenizing", environment))


async def _compare(files: "Files", source: TokenizerSource) -> list[Finding]:
    reference, golden = files.recorded.reference, files.recorded.golden
    # An engine that is sent ids has its text tokenized by the reference's files, under the transformers beside it.
    is_in_question = source.path or (
        BackendClient in files.offers and _may_tokenize_differently(files.converter, golden)
    )
    if source.opener != THROUGH_TRANSFORMERS:
        environment, original = files.with_engine, reference.path
    elif golden.facts.task != "speech" and is_in_question:
        # With no reference here, the prompts' ids in the golden are still something to be held to.
        environment, original = files.converter, reference.path or source.path
    else:
        return []
    if not original or not (version := environment.versions.get("transformers")):
        return [_without_the_reference(source, golden)]
    own_files = stamp(files.artifact.files()) if source.path else ""
    request = tokenizer_request(files.recorded, "its tokenizer" if source.path else f"transformers {version}", original)
    job = compare_tokenizer(Address(source.opener, str(source.path or original), own_files), request)
    try:
        differences, items = await reference.steps.run(reference.task(job, "tokenizing", environment))
    except StepFailed as error:
        if error.failure.kind is FailureKind.UNSUPPORTED:
            return [out_of_scope(TOKENIZER.name, error.failure.reason)]  # the artifact has none
        return [Finding(TOKENIZER.name, Verdict.CRASH, f"with {request.title}: {error}", kind=FaultKind.FILES)]
    wrong = [
        Finding(TOKENIZER.name, Verdict.MISMATCH, why, where, kind=FaultKind.FILES, advice=advice)
        for why, where, advice in differences
    ]
    sound = Finding(TOKENIZER.name, Verdict.PASS, f"{request.title} gives the reference's ids")
    return (wrong or [sound]) + (items if source.path and reference.path else [])


def tokenizer_request(recorded: "Recorded", title: str, original: Path) -> TokenizerRequest:
    """`original` is the folder of the tokenizer to compare with."""
    golden, inputs = recorded.golden, recorded.inputs
    return TokenizerRequest(
        title=title,
        reference=str(original),
        fingerprint=recorded.reference.fingerprint.get("tokenizer", ""),
        prompts=inputs.prompts,
        recorded=[entry.prompt for entry in golden.group("text")],
        languages=(inputs.source_language, inputs.target_language),
        end_ids=golden.facts.end_ids,
        tokens=golden.facts.tokens,
        longest=min(golden.declared.values(*LONGEST), default=sys.maxsize),
        generates=golden.facts.task != "encoder",
        has_token_types=any(entry.token_types for entry in golden.entries)
        or bool(golden.declared.values("type_vocab_size")),
        has_rules_of_its_base=recorded.reference.assembled,
    )


def _without_the_reference(source: TokenizerSource, golden: Golden) -> Finding:
    if not source.path:
        return out_of_scope(TOKENIZER.name, "it has none of its own, and the reference's is not here")
    own = [file for name in TOKENIZER_FILES if (file := source.path / name).exists()]
    if own and all(map(golden.declared.has_a_copy_of, own)):
        return Finding(TOKENIZER.name, Verdict.PASS, "its files are the reference's")
    return not_examined(TOKENIZER.name, _NO_REFERENCE, advice=WITH_THE_REFERENCE)


def _may_tokenize_differently(environment: "Environment", golden: Golden) -> bool:
    """Whether the reference's own tokenizer could give other ids here than it gave for the golden."""
    same_release = environment.versions.get("transformers") == golden.provenance.versions.get("transformers")
    return not same_release or any("tokenizers" in Path(overlay).name for overlay in environment.overlays)


@step
def compare_tokenizer(
    context: Context, tokenizer: Address, request: TokenizerRequest
) -> tuple[Sequence[tuple[str, str, str]], list[Finding]]:
    """Each way in which a tokenizer differs from the reference's, with an example and advice; and its items."""
    from harness.tokenizer.comparison import compare_tokenizers

    context.progress("tokenizing")
    own = pkgutil.resolve_name(tokenizer.opener)(Path(tokenizer.path))
    differences, items = compare_tokenizers(own, request, context.progress)
    return [(x.reason, x.example, x.advice) for x in differences], items  # the coordinator lacks their module's imports


@step
def encode_texts(context: Context, tokenizer: Address, texts: list[str]) -> list[list[int]]:
    context.progress("tokenizing")
    own = pkgutil.resolve_name(tokenizer.opener)(Path(tokenizer.path))
    return [own.encode(text, add_special_tokens=True) for text in texts]
