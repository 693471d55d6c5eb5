"""A driver: all that the runner knows of how a variant's model is run. `harness.instances` has the kinds."""

import pkgutil
from functools import cached_property
from typing import TYPE_CHECKING

from harness import registry
from harness.case.case import Case
from harness.case.schema import Variant
from harness.cluster.placement import Cluster
from harness.compare.expectation import Expectation, NoExpectation
from harness.core.cell import Cell
from harness.core.finding import Finding, Link, not_examined
from harness.core.instance import Observed
from harness.core.shape import Shape
from harness.runner.plan import Planned, plan_cell
from harness.sources.targets import Conversion, Target, target_of

if TYPE_CHECKING:
    from harness.runner.cell_run import CellRun


class Driver:
    """The defaults are those of a model that the harness loads itself."""

    offers: frozenset[type]  # the capabilities that are known before it runs, and that decide the golden's parts
    takes_a_device = True
    can_be_explained = False  # `explain` can load it again, and so its trace is kept

    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    @cached_property
    def target(self) -> Target:
        return target_of(self.variant)

    @property
    def dtypes(self) -> list[str]:
        return self.variant.dtypes

    @property
    def address(self) -> str:
        """What users know the model by, where that is not its files or its engine."""
        return ""

    @property
    def is_repeatable(self) -> bool:
        """Whether its files and libraries decide its result, so that an interrupted run can keep that."""
        return bool(self.variant.engine.installation.package)

    @property
    def may_offer(self) -> frozenset[type]:
        """All that a golden may have to serve for it."""
        return self.offers

    def verify(self, timeout: float) -> None:
        """Raises HarnessError where it is plain, before any cell runs, that the model cannot be asked."""

    def may_hold_a_gpu_of(self, cluster: Cluster) -> bool:
        """Whether the model may be on one of the cluster's GPUs, whatever the harness does."""
        return False

    def plan(self, cell: Cell, shape: Shape | None, cluster: Cluster, device: str, *, may_rehearse: bool) -> Planned:
        return plan_cell(cell, self.target, shape, cluster, device, may_rehearse=may_rehearse)

    def link_of(self, cell: Cell) -> Link:
        """The link that the cell tests, as far as that is known before it runs."""
        return Link.CONVERSION if cell.precision == "float32" else Link.PRECISION

    def with_a_fresh_conversion(self) -> "Driver | None":
        """The same, on a new conversion of the reference in place of the user's files."""
        if not (self.variant.path and (converter := self.variant.engine.converter)):
            return None
        fresh = type(self)(self.variant)
        fresh.target = Conversion(self.variant, converter, converter.serving(self.variant.dtypes))
        return fresh

    async def with_files_examined(self, run: "CellRun") -> "CellRun":
        return await run.with_files_examined()

    def unverified(self) -> Finding:
        """The gap that it has where nothing can read its weights, unless its limit is sharp enough without."""
        advice = "Add a cell in float32, or store the weights in a form that the harness reads."
        return not_examined("the weights", advice=advice, gap="weights")

    async def ask(self, run: "CellRun") -> tuple[Observed, Expectation | NoExpectation | None]:
        """Has the cell's instance asked, and works out what it should have given, if it gave anything."""
        raise NotImplementedError


def driver_of(variant: Variant) -> Driver:
    driver: Driver = pkgutil.resolve_name(registry.DRIVERS)(variant)
    return driver


def offered_in(case: Case) -> frozenset[type]:
    """The capabilities of all of the case's variants, which its one golden has to serve."""
    return frozenset[type]().union(*(driver_of(variant).may_offer for variant in case.variants.values()))
