"""Has a server asked, and works out from its own words, or from its file, what it should give."""

import contextlib
import os
import socket
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from harness import registry
from harness.artifact import Artifact
from harness.case.schema import Variant
from harness.cluster.placement import Cluster
from harness.compare.expectation import Expectation, NoExpectation
from harness.core.cell import Cell
from harness.core.check import UnverifiedWeights
from harness.core.finding import Finding, Link, Verdict, not_examined
from harness.core.instance import Observed, Opener
from harness.core.shape import LIGHT_PROCESS, Needs, Shape
from harness.instances.expectations import LoadedCell, expectation_of
from harness.instances.server.answers import Description, NamedWeights, ServedPrecision
from harness.instances.server.client import EncoderClient, HeavyLoad, ReferenceAtHand, ServerClient
from harness.instances.server.connection import ServerFault
from harness.instances.server.dialect import making_sense
from harness.instances.server.expectations import in_a_served_precision, with_own_weights, with_rounded_merges
from harness.instances.server.instance import Launching, Url
from harness.instances.server.served_files import (
    may_be_another_release,
    with_a_plain_quantization,
    with_each_recorded_file,
    with_the_named_file,
)
from harness.protocol import Loaded
from harness.reference.recorded_artifacts import artifacts_in
from harness.runner.cell_run import CellRun
from harness.runner.driver import Driver
from harness.runner.plan import Planned
from harness.sources.environments import WITHOUT_TORCH, Libraries
from harness.sources.reference import Reference
from harness.sources.targets import Target, UsersArtifact
from harness.support.dtypes import AS_SERVED, QUANTIZED
from harness.support.errors import HarnessError
from harness.support.messages import SETTING, Message
from harness.weights.types import BASE_DTYPE


class _ServerDriver(Driver):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.offers = frozenset([ServerClient, EncoderClient, *([HeavyLoad] if variant.heavy else [])])

    def marks(self, run: CellRun) -> tuple[type, ...]:
        """A file that is only on record cannot give the reference its weights."""
        may_be_on_record = artifacts_in(run.recorded.golden) and not self.target.has_own_files
        is_at_hand = run.prepared.reference.is_here and not may_be_on_record
        return (*([HeavyLoad] if self.variant.heavy else []), *([ReferenceAtHand] if is_at_hand else []))

    def link_of(self, cell: Cell) -> Link:
        return Link.MODEL

    def opener(self, run: CellRun) -> Opener:
        raise NotImplementedError

    def may_compute_on_a_gpu(self, run: CellRun) -> bool:
        return run.prepared.device == "cuda"

    async def ask(self, run: CellRun) -> tuple[Observed, Expectation | NoExpectation | None]:
        if run.recorded.golden.facts.task not in ("decoder", "encoder"):
            case = run.prepared.reference.case.name
            raise HarnessError(f"{case}: a server is checked only on a decoder, an embedder or a reranker.")
        # A request's own timeout comes first, as it can say more. Backing off may take as long again.
        task = replace(run.asking(self.opener(run)), timeout=3 * run.settings.timeout + 200, memory_limit=None)
        observed = await run.observe(replace(task, preload=WITHOUT_TORCH, counts_io=True))
        if not observed.traces:
            return replace(observed, server=self.variant.engine.title), None
        (said,), has_file = observed.details, self.target.has_own_files
        assert isinstance(said, Description)
        precision = _precision(said.precision, run.cell, has_file=has_file)
        on_gpu = self.may_compute_on_a_gpu(run)
        if has_file:
            computed, expectation = await _held_to_the_file(run, precision, on_gpu=on_gpu)
        else:
            computed = QUANTIZED if precision.bits else precision.dtype
            expectation = await in_a_served_precision(run.recorded, precision)
        observed = replace(
            observed,
            traces=[replace(observed.traces[0], loaded=Loaded(computed=computed))],
            details=[replace(said, precision=precision)],
            stored=run.stored,
            file_type=precision.name or (f"about {precision.bits:.0f} bits" if precision.bits else ""),
        )
        # The noises of a golden are a CPU's. That of a GPU's kernels is measured on a file.
        takes_a_file = precision.is_coarse or (on_gpu and _drifts(run, observed, expectation))
        if not has_file and (own := await _of_a_likely_file(run, observed, on_gpu=on_gpu, may_make_one=takes_a_file)):
            expectation = own
        elif not has_file and isinstance(expectation, Expectation):
            expectation = await _of_the_nearest_merge(run, observed, expectation)
        return observed, replace(expectation, link=Link.MODEL)


class LaunchedServerDriver(_ServerDriver):
    """A server that the harness starts for each cell."""

    @property
    def dtypes(self) -> list[str]:
        return [AS_SERVED] if self.variant.engine.runs_files_as_stored else self.variant.dtypes

    def opener(self, run: CellRun) -> Opener:
        return Launching(
            launcher=self.variant.engine.launcher,
            path=str(run.artifact.path),
            mmproj=run.mmproj,
            dtype=run.cell.precision,
            parallel=run.cell.parallel,
            options=run.load_options,
            dialects=registry.DIALECTS,
            timeout=run.settings.timeout,
            memory_limit=self.variant.limits.host_memory,
            case_folder=str(run.prepared.reference.case.folder.absolute()),
            marks=self.marks(run),
        )


class _NoFiles(Target):
    is_users, has_own_files = True, False

    async def open(self, reference: Reference, libraries: Libraries) -> Artifact:
        return Artifact(Path(os.devnull))


class RunningServerDriver(_ServerDriver):
    """A server that the user runs. The variant's `path`, if it has one, names the weights that it should serve."""

    takes_a_device = is_repeatable = False
    _named: NamedWeights | None = None

    @property
    def may_offer(self) -> frozenset[type]:
        return self.offers if self.variant.path else self.offers | {UnverifiedWeights}

    @cached_property
    def target(self) -> Target:
        return UsersArtifact(self.variant) if self.variant.path else _NoFiles(self.variant)

    @property
    def dtypes(self) -> list[str]:
        return self.variant.dtypes if "dtypes" in self.variant.model_fields_set else [AS_SERVED]

    @property
    def address(self) -> str:
        return self.variant.url or ""

    def verify(self, timeout: float) -> None:
        """A server that cannot be asked at all is a usage error. One that fails later gets a verdict."""
        try:
            dialect = self._url(timeout).connect()
            if _is_this_hosts(urlsplit(self.address).hostname or ""):
                with contextlib.suppress(ServerFault), making_sense():  # it need not tell
                    self._named = dialect.named_weights()
        except ServerFault as fault:
            raise HarnessError(Message(f"The server at {self.address} ", fault.reason, ".")) from None

    def may_hold_a_gpu_of(self, cluster: Cluster) -> bool:
        """A server in a container here has an address of its own, so a GPU that is in use counts too."""
        host = urlsplit(self.address).hostname or ""
        is_here = host in (each.name for each in cluster.hosts) or _is_this_hosts(host)
        return is_here or any(gpu.is_in_use for gpu in cluster.gpus)

    def may_compute_on_a_gpu(self, run: CellRun) -> bool:
        """Servers do not tell. Only one on this host can be known to have none."""
        is_here = _is_this_hosts(urlsplit(self.address).hostname or "")
        return not is_here or bool(run.prepared.reference.pool.cluster.gpus)

    def plan(self, cell: Cell, shape: Shape | None, cluster: Cluster, device: str, *, may_rehearse: bool) -> Planned:
        return Planned(cell, Needs(LIGHT_PROCESS))

    async def with_files_examined(self, run: CellRun) -> CellRun:
        if not self.variant.path:
            return (self._named and await with_the_named_file(run, self._named)) or await run.with_files_examined()
        given = await run.with_files_examined()
        if self._named and await may_be_another_release(given, self._named):
            return await with_the_named_file(run, self._named) or given
        return given

    def unverified(self) -> Finding:
        advice = Message(
            "Give ", SETTING["path"], " with the file that it serves. The engine of that file has to be installed here."
        )
        return not_examined("the served weights", advice=advice, gap="served-weights")

    def with_a_fresh_conversion(self) -> None:
        return None

    def opener(self, run: CellRun) -> Opener:
        return replace(self._url(run.settings.timeout), marks=self.marks(run))

    async def ask(self, run: CellRun) -> tuple[Observed, Expectation | NoExpectation | None]:
        observed, expectation = await super().ask(run)
        return replace(
            observed, device="server", server=observed.server if observed.traces else "the server"
        ), expectation

    def _url(self, timeout: float) -> Url:
        variant = self.variant
        return Url(
            url=self.address,
            model=variant.served_model,
            dialects=registry.DIALECTS,
            timeout=timeout,
            allow_reload=variant.allow_reload,
        )


def _is_this_hosts(host: str) -> bool:
    """Only an address of this host's own can be bound. Nothing is sent, and nothing listens."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as unused:
            unused.bind(address)
    except OSError:
        return False
    return True


def _precision(said: ServedPrecision, cell: Cell, *, has_file: bool) -> ServedPrecision:
    """The user's word, or the file, comes before a guess."""
    if cell.precision == AS_SERVED:
        return replace(said, assumed="") if has_file and said.bits else said
    if cell.precision == QUANTIZED or cell.precision.startswith("int8"):
        return replace(said, bits=said.bits or 8)
    return replace(said, dtype=cell.precision, assumed="", bits=said.bits if cell.precision != "float32" else None)


def _drifts(run: CellRun, observed: Observed, expectation: Expectation | NoExpectation) -> bool:
    return any(finding.verdict is Verdict.DRIFT for finding in run.judge(observed, expectation).findings)


async def _of_a_likely_file(
    run: CellRun, observed: Observed, *, on_gpu: bool, may_make_one: bool
) -> Expectation | None:
    """The limit of a recorded file, or of one that is quantized plainly, if the server keeps to it.

    A sound server need not: it may have another file of the same model.
    """
    (said,) = observed.details
    assert isinstance(said, Description)

    async def kept_to(likely: CellRun | None, note: str) -> Expectation | None:
        if not (likely and (said.top or not said.generates)):
            return None
        _, expectation = await _held_to_the_file(likely, said.precision, on_gpu=on_gpu)
        is_kept = isinstance(expectation, Expectation) and not _drifts(run, observed, expectation)
        return replace(expectation, notes=(note,)) if is_kept and isinstance(expectation, Expectation) else None

    for recorded in with_each_recorded_file(run, said):
        if own := await kept_to(recorded, f"It gives what the recorded {recorded.artifact.path.name} gives."):
            return own
    made = await with_a_plain_quantization(run, said) if may_make_one and (said.top or not said.generates) else None
    return await kept_to(made, f"It gives what the reference gives when it is stored as {said.precision.name}.")


async def _of_the_nearest_merge(run: CellRun, observed: Observed, expectation: Expectation) -> Expectation:
    """A server may apply an adapter exactly, or serve a merge that was rounded. Either is the same model."""
    if not (expectation.golden.declared.values(BASE_DTYPE) and _drifts(run, observed, expectation)):
        return expectation
    return next(
        (x for x in await with_rounded_merges(run.recorded, expectation) if not _drifts(run, observed, x)), expectation
    )


async def _held_to_the_file(
    run: CellRun, precision: ServedPrecision, *, on_gpu: bool
) -> tuple[str, Expectation | NoExpectation]:
    """The precision that the server computes the file in, and what it should then give."""
    artifact, own = run.artifact, run.artifact.precisions("cpu")[-1]
    is_the_files = own == QUANTIZED if artifact.computes_as_the_reference else own != "float32"
    computed = own if artifact.has_own_rounding and is_the_files else precision.dtype
    expectation = await expectation_of(LoadedCell(run, Loaded(computed=computed, stored=run.stored), on_gpu=on_gpu))
    if isinstance(expectation, NoExpectation):
        return computed, expectation
    expectation = await with_own_weights(run.recorded, expectation, run.with_engine)
    if computed != QUANTIZED or not artifact.computes_as_the_reference:
        return computed, expectation
    # Between its quantized matrix multiplications, a server computes in its own dtype.
    rest = await in_a_served_precision(run.recorded, ServedPrecision(dtype=precision.dtype))
    if isinstance(rest, NoExpectation):
        return computed, rest
    limit = replace(expectation.limit, parts=(*expectation.limit.parts, *rest.limit.parts))
    return computed, replace(expectation, limit=limit)
