"""Has a backend load a variant's files in each of a cell's workers."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from harness import registry
from harness.backends.client import BackendClient
from harness.case.schema import Variant
from harness.cluster.task import Task
from harness.compare.expectation import Expectation, NoExpectation
from harness.core.cell import Scope
from harness.core.failures import NotMeasured
from harness.core.finding import Finding, note
from harness.core.instance import Observed, RankState
from harness.core.trace import Trace
from harness.golden.golden import BeamSearch, GoldenFiles
from harness.instances.backend.instance import BackendDetails, Loading
from harness.instances.expectations import LoadedCell, expectation_of
from harness.runner.cell_run import CellRun
from harness.runner.driver import Driver
from harness.support.spelling import size
from harness.weights.inspection import Inspection

# A rank that stages less than this beyond its share cannot be told from a process's own overhead.
_STAGING_VISIBLE = 64 << 20
_STAGING_SHARE = 0.95


class BackendDriver(Driver):
    can_be_explained = True

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.offers = frozenset([BackendClient, *([BeamSearch] if variant.engine.searches_beams else [])])

    async def ask(self, run: CellRun) -> tuple[Observed, Expectation | NoExpectation | None]:
        observed, installation = await run.observe(await asking(run)), self.variant.engine.installation
        # A worker that died has not said what it imported, and an engine need not be a Python package.
        versions = {name: x for name, x in run.runtime.versions.items() if name == installation.package}
        origin = installation.origin(self.variant, run.libraries.runtime)
        notes = [*observed.findings, *_staging(observed.ranks), *([note(origin)] if origin else [])]
        observed = replace(observed, versions=versions | dict(observed.imported), findings=notes)
        if observed.failure:
            return observed, None
        first, (details,) = _completed(observed.traces[0], run), observed.details
        assert isinstance(details, BackendDetails)
        searched = BeamSearch in self.offers or any(
            x.score is not None for y in first.probes.values() for x in y.outputs
        )
        loaded = LoadedCell(
            run, first.loaded, details.precisions, searches=searched, on_gpu=run.prepared.device == "cuda"
        )
        observed = replace(observed, traces=[first, *observed.traces[1:]], stored=first.loaded.stored)
        return observed, await expectation_of(loaded)


def loading(run: CellRun) -> Loading:
    variant, shape = run.driver.variant, run.prepared.shape
    return Loading(
        backend=registry.backend_name(variant.engine),
        path=str(run.artifact.path),
        mmproj=run.mmproj,
        dtype=run.cell.precision,
        parallel=run.cell.parallel,
        tp_plan=variant.tp_plan,
        options=run.load_options,
        decode=variant.decode,
        own_files=run.driver.target.has_own_files,
        cpu_will_do=run.settings.device == "auto",
        saves_time=bool(shape and shape.is_large and run.settings.saves_time and run.cell.scope is Scope.WHOLE),
    )


async def asking(run: CellRun, ranks: int | None = None, **changes: object) -> Task[Observed]:
    """The task that asks the cell's backend, with these changes to its `Loading`."""
    golden = await _with_own_routes(run)
    return run.asking(replace(loading(run), has_own_routes=golden is not None, **changes), golden, ranks)  # type: ignore[arg-type]


async def _with_own_routes(run: CellRun) -> GoldenFiles | None:
    """The golden with the expert routing of the reference on the artifact's weights, which a cell needs to run."""
    inspection = run.observation(Inspection)
    if (
        run.recorded.golden.routes
        and inspection.read_back
        and inspection.may_be_read_back
        and not inspection.has_stand_ins
    ):
        with contextlib.suppress(NotMeasured):
            searches = BeamSearch in run.driver.offers
            return (await run.recorded.rounded(inspection.read_back, run.with_engine, searches=searches))[1]
    return None


def _completed(trace: Trace, run: CellRun) -> Trace:
    """Adds what the backend could not tell: its tokens' names, and the types that a checkpoint was cast to."""
    folder, inspection = run.recorded.reference.path, run.observation(Inspection)
    if not trace.pieces and folder and (folder / "tokenizer.json").exists():
        from tokenizers import Tokenizer

        vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
        trace = replace(trace, pieces={str(token): piece for piece, token in vocabulary.items()})
    if run.artifact.computes_as_the_reference:
        cast = sorted({x.dtype for x in inspection.tensors if x.error and inspection.may_be_read_back})
        trace = replace(trace, loaded=replace(trace.loaded, stored=run.stored or cast))
    return trace


def _staging(ranks: Sequence[RankState]) -> list[Finding]:
    peaks, whole, held = (
        [x.load_peak_bytes for x in ranks],
        ranks[0].loaded.whole_bytes,
        max(ranks[0].loaded.rank_bytes, 0),
    )
    if len(ranks) == 1 or whole - held < _STAGING_VISIBLE or min(peaks) < _STAGING_SHARE * whole:
        return []
    said = (
        f"Every rank stages a whole copy while it loads: it peaks at {size(max(peaks))}, to keep {size(held)}. That is "
        f"{size(sum(peaks))} of host memory at {len(ranks)} ranks, and {size(2 * sum(peaks))} at {2 * len(ranks)}."
    )
    return [note(said)]
