"""Runs the cells whose model is behind a server."""

import statistics
from dataclasses import replace

from harness import registry
from harness.artifact import Artifact
from harness.case.terms import in_keys
from harness.compare.expectation import Expectation, NoExpectation
from harness.compare.inventory import Item, not_examined
from harness.compare.judge import Demands, Judgement
from harness.compare.verdict import FaultKind, Finding, Link, SkipCause, Verdict
from harness.inventory.reference import reference_items
from harness.protocol import Loaded
from harness.report.evidence import points_to_plot
from harness.report.model import CellResult, Cost, Effect, Evidence, OutputRow, RankResult, Texts
from harness.runner.cells import CaseRun
from harness.runner.expectations import (
    LoadedCell,
    expectation_of,
    in_a_served_precision,
    with_a_rounded_merge,
    with_own_weights,
)
from harness.runner.files import Examined, examine
from harness.runner.outputs import Outputs
from harness.runner.plan import CellKey
from harness.runner.prepare import Prepared
from harness.runner.results import add_tensors
from harness.runner.targets import Target
from harness.server import generated, numbers
from harness.server.judge import ServerJudge, Unsharded
from harness.support.dtypes import AS_SERVED
from harness.support.errors import HarnessError
from harness.support.spelling import common_start, size
from harness.trace.answers import Description, ServedPrecision, Transcript
from harness.trace.declared import Declared
from harness.trace.golden import Golden
from harness.trace.wording import UNREADABLE
from harness.wire.jobs import Asked, AskServer

_NO_TEXT = "a server lists too few log-probabilities for a text's own tokens"
_SAME_SIZE = 1e-3
_MOST_TEXTS = 8


class ServingRun(CaseRun):
    async def _run(self, cell: CellKey, target: Target, artifact: Artifact, golden: Golden) -> CellResult:
        variant = target.variant
        if not variant.is_served:
            return await super()._run(cell, target, artifact, golden)
        if golden.facts.task != "decoder":
            raise HarnessError(f"{self.case.name}: a server is checked only on a model that continues text, a decoder.")
        prepared = await self._with_wording(golden)
        golden = await prepared.recorded()
        files = await examine(prepared, target, artifact, self.libraries) if variant.path else None
        title = "the server" if variant.url else variant.engine.title
        job = AskServer(
            loading=replace(self.loading(cell, artifact.path), golden=str(prepared.golden_file.path)),
            url=variant.url or "",
            model=variant.served_model,
            launcher=variant.engine.launcher,
            dialects=registry.DIALECTS,
            timeout=self.settings.timeout,
            memory_limit=variant.limits.host_memory,
        )
        # The worker's own timeout comes first, as it can say more. Backing off may take as long again.
        task = replace(self.task(job, cell), timeout=3 * job.timeout + 200, preload=(), memory_limit=None)
        async with self.pool.run(task) as outcome:
            if outcome.failure:
                return self.results.of_failure(cell, outcome.failure, "run").model_copy(update={"server": title})
            asked = outcome.values[0]
        if asked.heard:
            result = await self._judged_server(cell, prepared, artifact, files, asked, asked.heard)
        else:
            cause = SkipCause.MACHINE if asked.verdict == Verdict.SKIP else None
            judgement = Judgement(verdict=Verdict(asked.verdict), reason=asked.reason, skip_cause=cause)
            result = self.results.of(cell, judgement)
            result.details, result.server = asked.log, title
        result.by_rank = [
            RankResult(weight_bytes=x.loaded.rank_bytes, split_layers=len(x.loaded.split_layers), curve=x.curve)
            for x in asked.ranks
        ]
        result.whole_bytes = asked.ranks[0].loaded.whole_bytes if asked.ranks else 0
        result.device = "server" if variant.url else result.device
        result.seconds, result.recorded_with = outcome.seconds, golden.provenance.versions
        return result

    async def _with_wording(self, golden: Golden) -> Prepared:
        """A stored golden that was recorded for no server is left as it is. One in the cache stands in, if it can."""
        if golden.wording or self.prepared.reference.seeded or self.settings.frozen:
            return self.prepared
        try:
            await self.prepared.reference.folder()
        except HarnessError:
            return self.prepared
        return self.prepared.with_case()

    async def _judged_server(
        self,
        cell: CellKey,
        prepared: Prepared,
        artifact: Artifact,
        files: Examined | None,
        asked: Asked,
        heard: Transcript,
    ) -> CellResult:
        golden, variant, said = await prepared.recorded(), self.case.variants[cell.variant], heard.description
        precision = _precision(said.precision, cell, files)
        heard.description = said = replace(said, precision=precision)
        if files:
            computed, expectation = await self._held_to_the_file(cell, prepared, artifact, files, precision)
            findings, items = [*files.audit, *files.findings, *_other_file(said, artifact)], files.items
        else:
            computed = "int8" if precision.bits else precision.dtype
            expectation = await in_a_served_precision(prepared, precision)
            findings, items = [], _items_without_a_file(golden, precision)

        key, one_rank = replace(cell, ranks=1), None
        self.transcripts[cell] = heard
        if cell.ranks > 1 and key in self._tasks and (whole := await self._tasks[key]) and key in self.transcripts:
            one_rank = Unsharded(self.transcripts[key], whole.findings)
        rows = _outputs(heard, golden, self.case.expected)
        effect = Effect(what="outputs", changed=sum(row.changed for row in rows), of=len(rows)) if rows else None
        demands = Demands(
            variant.limits.on_quality, Outputs(rows, effect).measures, _NO_TEXT if self.case.text else None
        )

        def judged(expected: Expectation | NoExpectation) -> tuple[ServerJudge, Judgement]:
            judge, ranks = ServerJudge(heard, expected, golden), [rank.loaded for rank in asked.ranks]
            return judge, judge.judge(files=findings, items=items, ranks=ranks, one_rank=one_rank, demands=demands)

        judge, judgement = judged(expectation)
        if not files and _drifts(judgement) and (rounded := await with_a_rounded_merge(prepared, expectation)):
            again = judged(rounded)
            if not _drifts(again[1]):
                expectation, (judge, judgement) = rounded, again

        result = self.results.of(cell, judgement)
        result.dtype = computed if cell.dtype == AS_SERVED else cell.dtype
        result.server, result.requests, result.computed = said.title, heard.requests, computed
        result.stored = list(files.stored) if files else []
        add_tensors(result, files.inspection.tensors if files else ())
        result.file_type = (
            result.file_type or precision.name or (f"about {precision.bits:.0f} bits" if precision.bits else "")
        )
        result.versions = {said.package: said.version} if said.package and said.version else {}
        result.outputs, result.effect, result.texts = rows, effect, _texts(rows)
        result.evidence, result.speed = _evidence(judge, expectation, judgement), _speed(heard)
        result.notes += map(
            str if self.case.is_from_flags else in_keys, _notes(judgement, said, computed, has_file=bool(files))
        )
        result.notes += [f"Nothing was measured on the text: {_NO_TEXT}."] if self.case.text else []
        return result

    async def _held_to_the_file(
        self, cell: CellKey, prepared: Prepared, artifact: Artifact, files: Examined, precision: ServedPrecision
    ) -> tuple[str, Expectation | NoExpectation]:
        """The dtype that the server computes the file in, and what it should then give."""
        own = artifact.dtypes("cpu")[-1]
        computed = own if artifact.has_own_rounding and own != "float32" else precision.dtype
        loaded = Loaded(computed="int8_float32" if computed == "int8" else computed, stored=files.stored)
        golden, loading = await prepared.recorded(), self.loading(cell, artifact.path)
        expectation = await expectation_of(
            LoadedCell(prepared, golden, artifact, files.inspection, loading, loaded, (), False)
        )
        if isinstance(expectation, NoExpectation):
            return computed, expectation
        expectation = await with_own_weights(prepared, expectation)
        if computed != "int8" or not artifact.computes_as_the_reference:
            return computed, expectation
        # Between its quantized products, a server computes in its own dtype.
        rest = await in_a_served_precision(prepared, ServedPrecision(dtype=precision.dtype))
        if isinstance(rest, NoExpectation):
            return computed, rest
        limit = replace(expectation.limit, parts=(*expectation.limit.parts, *rest.limit.parts))
        return computed, replace(expectation, limit=limit)


def _drifts(judgement: Judgement) -> bool:
    return any(x.verdict is Verdict.DRIFT for x in judgement.findings)


def _precision(said: ServedPrecision, cell: CellKey, files: Examined | None) -> ServedPrecision:
    """The user's word, or the file, comes before a guess."""
    if cell.dtype == AS_SERVED:
        return replace(said, assumed="") if files and said.bits else said
    if cell.dtype.startswith("int8"):
        return replace(said, bits=said.bits or 8)
    return replace(said, dtype=cell.dtype, assumed="", bits=said.bits if cell.dtype != "float32" else None)


def _other_file(said: Description, artifact: Artifact) -> list[Finding]:
    """A finer file than the one that was named would keep to its limit, so only what the server tells can show it."""
    if not (own := artifact.contents()):
        return []
    if said.weight_bytes and own.whole_bytes and abs(said.weight_bytes / own.whole_bytes - 1) > _SAME_SIZE:
        difference = f"its weights take {size(said.weight_bytes)}, and the file's {size(own.whole_bytes)}"
    elif said.stored and own.stored and set(said.stored) != set(own.stored):
        difference = f"its tensors are {', '.join(said.stored)}, and the file's {', '.join(own.stored)}"
    else:
        return []
    reason = f"{said.title} serves another file than {artifact.path.name}: {difference}"
    advice = "Start it on that file, or name the one that it serves."
    return [Finding("file", Verdict.MISMATCH, reason, kind=FaultKind.FILES, link=Link.MODEL, advice=advice)]


def _items_without_a_file(golden: Golden, precision: ServedPrecision) -> list[Item]:
    items = list(reference_items(golden.facts, golden.declared or Declared(), [], same_code=False))
    if precision.is_coarse:
        why = f"at about {precision.bits:.0f} bits, rounding could hide a fine-tune; give the file with --weights"
        items.append(not_examined("its weights", why))
    return items


def _notes(judgement: Judgement, said: Description, computed: str, *, has_file: bool) -> list[str]:
    precision, notes = said.precision, []
    if precision.assumed and not (has_file and computed != precision.dtype):
        what = f"weights of about {precision.bits:.0f} bits" if precision.bits else precision.dtype
        notes.append(f"The limit assumes {what}, as {precision.assumed}. --weights or --dtypes says otherwise.")
    if (measured := next((x for x in judgement.findings if x.probe == "prompts" and x.used is not None), None)) and (
        judgement.verdict is Verdict.PASS and judgement.hides_below
    ):
        notes.append(
            f"Its log-probabilities are off by {measured.reason}. A fault below {judgement.hides_below:.2g} would pass."
        )
    return notes


def _outputs(heard: Transcript, golden: Golden, expected: list[str | None]) -> list[OutputRow]:
    """What users get: the text under the server's own defaults."""
    wanted = dict(zip((entry.name for entry in golden.group("text")), expected, strict=False))
    return [
        OutputRow(
            input=x.text,
            reference_output=text.strip(),
            output=answer.text.rstrip(UNREADABLE).strip(),
            expected=wanted.get(x.name),
        )
        for x in golden.group("text")
        if (answer := heard.by_default.get(x.name)) and answer.text is not None
        if (text := generated.reference_text(x, golden)) is not None
    ]


def _texts(rows: list[OutputRow]) -> list[Texts]:
    texts = []
    for row in sorted(rows, key=lambda row: not row.changed)[:_MOST_TEXTS]:
        expected, actual = (
            [f"{word} " for word in text.split(" ")] for text in (row.reference_output or "", row.output)
        )
        parts_at = common_start(expected, actual) if row.changed else None
        texts.append(Texts(prompt=row.input[:300], expected=expected, actual=actual, parts_at=parts_at))
    return texts


def _evidence(judge: ServerJudge, expectation: Expectation | NoExpectation, judgement: Judgement) -> Evidence | None:
    measured = [x for x in judgement.findings if x.used is not None and x.probe in judge.positions]
    if not measured or isinstance(expectation, NoExpectation):
        return None
    probe = max(measured, key=lambda finding: finding.used or 0).probe
    errors = [x.error for x in numbers.against_golden(judge.positions[probe], expectation.golden)]
    limit = numbers.position_limit(expectation.limit, list(judge.positions[probe]))
    return Evidence(probe=probe, errors=points_to_plot(errors), limit=limit, worst=[])


def _speed(heard: Transcript) -> Cost | None:
    """These prompts were asked once before, which is their warm-up."""
    if not (answers := [answer for answer in heard.by_default.values() if answer.generated]):
        return None
    seconds = [answer.seconds for answer in answers]
    return Cost(
        tokens_per_second=sum(x.generated or 0 for x in answers) / sum(seconds), latency=statistics.median(seconds)
    )
