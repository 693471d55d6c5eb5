"""The second half of `harness record`: checks the case's own files, and keeps in the golden each one that passes."""

import contextlib
from dataclasses import replace
from pathlib import Path

from harness.case.case import Case
from harness.case.hub_names import is_on_hub
from harness.case.options import Settings
from harness.checks.tokenizer import tokenized
from harness.cluster.pool import Pool
from harness.core.cell import Cell
from harness.core.conclude.gaps import with_gaps_named
from harness.core.failures import StepFailed
from harness.core.finding import SkipCause, Verdict
from harness.core.instance import Observed
from harness.core.roundings import AsArtifact
from harness.golden.golden import load_golden, save_golden
from harness.reference.recorded_artifacts import ARTIFACTS, RecordedArtifact, RecordedGap, RecordedRun, kernels_of
from harness.report.model import CellResult
from harness.runner.cell_run import CellRun
from harness.runner.prepare import with_hub_files
from harness.runner.run import Run
from harness.support.dtypes import dtype_name, parse_dtype
from harness.support.errors import HarnessError
from harness.tokenizer.request import AWKWARD
from harness.weights.inspection import Inspection


def record_artifacts(case: Case, pool: Pool, settings: Settings, device: str) -> list[str]:
    """Returns what to say of each of the case's files. A server is not asked: the file that it should serve is run."""
    lines, recorded, run, seen = [], list[RecordedArtifact](), None, []
    for name in (name for name, variant in case.variants.items() if variant.path):
        try:
            if (variant := (own := _of_its_file(case, name, device)).variants[name]) in seen:
                continue  # a file, and its server
            seen.append(variant)
            checking = Run(pool, replace(settings, ranks=1, device=device, report_dir=pool.folder / "report"))
            cells = checking.run_cases([own]).cells
        except HarnessError as error:
            lines.append(f"{name}: not recorded. {error}")
            continue
        if not checking.report.finished:
            raise KeyboardInterrupt
        if other := next((x for x in cells if x.verdict is not Verdict.PASS and not x.is_impossible), None):
            lines.append(f"{name}: not recorded, as its verdict is {other.verdict}: {other.reason.rstrip('.')}.")
            lines.append("  The golden is written all the same. Checking this file will take the reference.")
            continue
        run = pool.wait(checking.case_runs[0].open(Cell(name, cells[0].dtype)))
        recorded.append(artifact := pool.wait(_kept(run, cells)))
        lines.append(f"{name}: {artifact.name} passes, and is recorded with the digest {artifact.digest}.")
    if run:
        file = run.prepared.golden_file.destination
        save_golden(load_golden(file).with_part(ARTIFACTS, _merged(recorded)), file)
    return lines


def _of_its_file(case: Case, name: str, device: str) -> Case:
    """The case with one variant, which runs that variant's file in each precision that it or a server may."""
    variant = with_hub_files(case, {name}).variants[name]
    if not Path(variant.path or "").exists() and not is_on_hub(variant.path or "", case.folder):
        raise HarnessError(f"There is no {variant.path}.")
    own = [] if variant.url else variant.dtypes
    usual = [
        parse_dtype(dtype_name(x)) for x in variant.engine.open(Path(variant.path or ""), variant).precisions(device)
    ]
    dtypes = list({variant.engine.precision_of(dtype): dtype for dtype in (*usual, *own)}.values())
    changes = {
        "url": None,
        "served_model": None,
        "allow_reload": False,
        "heavy": False,
        "parallel": [],
        "tensor_parallel": False,
        "dtypes": dtypes,
    }
    return replace(case, variants={name: variant.model_copy(update=changes)})


async def _kept(run: CellRun, cells: list[CellResult]) -> RecordedArtifact:
    run = await run.with_files_examined()
    artifact, inspection, golden = run.artifact, run.observation(Inspection), run.recorded.golden
    texts, ids = [*AWKWARD, *(entry.text for entry in golden.entries if entry.text)], {}
    for source in (source for source in artifact.tokenizers() if source.path and not golden.is_seeded):
        with contextlib.suppress(StepFailed):  # it has none
            ids[source.opener] = await tokenized(run.recorded.reference, source, artifact, texts, run.with_engine)
    contents, errors = artifact.contents(), sorted((x.error, x.dtype) for x in inspection.tensors if x.error)
    return RecordedArtifact(
        name=artifact.path.name,
        digest=await run.recorded.digest_of(artifact),
        entries=len(golden.entries),
        gaps=_gaps(run, cells),
        texts=texts,
        tokenized=ids,
        runs=await _runs(run, inspection.read_back) if inspection.read_back and not inspection.has_stand_ins else [],
        rounded={dtype: error for error, dtype in errors},
        stored=list(run.stored),
        weight_bytes=contents.whole_bytes if contents else 0,
        precisions=artifact.precisions("cpu"),
        has_own_rounding=artifact.has_own_rounding,
        computes_as_the_reference=artifact.computes_as_the_reference,
        kernel_options=list(artifact.kernel_options),
        kernels_vary_with=list(artifact.kernels_vary_with),
    )


def _gaps(run: CellRun, cells: list[CellResult]) -> list[RecordedGap]:
    """What the checks of its files left out, and no run of the model has cleared since."""
    accepted = {gap.item for cell in cells for gap in cell.not_examined}
    return [
        RecordedGap(x.subject, str(x.reason), x.gap, str(x.advice) if x.gap else "")
        for x in with_gaps_named(run.judge(Observed(), None).findings, ())
        if x.subject and not x.probe and (x.subject in accepted if x.gap else x.skip_cause is SkipCause.OUT_OF_SCOPE)
    ]


async def _runs(run: CellRun, read_back: AsArtifact) -> list[RecordedRun]:
    """The runs on its weights that its cells took, and those that they would take on another machine."""
    asked = [x for x in run.recorded.reference.roundings if isinstance(x[0], AsArtifact)]
    runs: list[RecordedRun] = []
    for rounding, environment, searches in [
        *sorted(asked, key=lambda x: not x[2]),
        (read_back, run.with_engine, False),
    ]:
        assert isinstance(rounding, AsArtifact)
        others = run.artifact.kernels_vary_with if rounding.computing else ()
        for each in (rounding, *(replace(rounding, **{key: not getattr(rounding, key)}) for key in others)):  # type: ignore[arg-type]
            if all(kept.kernels != kernels_of(each) for kept in runs):
                measured, _ = await run.recorded.rounded(each, environment, searches=searches)
                runs.append(RecordedRun(kernels_of(each), measured))
    return runs


def _merged(recorded: list[RecordedArtifact]) -> list[RecordedArtifact]:
    """Several variants may have the same file, each with settings of its own."""
    merged: dict[str, RecordedArtifact] = {}
    for each in recorded:
        first = merged.setdefault(each.digest, each)
        more = [run for run in each.runs if all(run.kernels != kept.kernels for kept in first.runs)]
        merged[each.digest] = replace(first, runs=[*first.runs, *more])
    return list(merged.values())
