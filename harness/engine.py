"""An engine: a library that runs models, and all that the coordinator knows of it.

It imports no model library. Its backend and its converter do, so it only names them, and workers import them.
The defaults are those of a user's backend, of which nothing is known.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, StrictBool, StrictInt

from harness.artifact import Artifact
from harness.cluster.launchers import Launcher, open_mpi
from harness.core.parallel import Layout, Parallel
from harness.core.shape import CUDA_CONTEXT, TORCH_PROCESS, Needs, Obstacle, Shape, TooFewLayers, bytes_of, undivided
from harness.install.environment import Environment
from harness.install.index import Index
from harness.support.dtypes import QUANTIZED, QUANTIZED_KEY
from harness.support.tables import Section, Table, Text, check_table

CONVERTER, RUNTIME = "converter", "runtime"  # the roles of a package that does both
REFERENCE_LIBRARIES = ("transformers", "tokenizers", "torch")
_KEEPS_WHOLE = ("replicate", "local_params", "sequence_parallel", "replicated_with_grad_allreduce", "all_reduce")


class EngineOptions(Section):
    """The keys of a variant that its engine reads. docs/cases.md describes each."""

    path: Text | None = None
    mmproj: Text | None = None  # the file with the vision tower, for an engine that keeps that apart
    python: Text | None = None  # of an existing environment, which is used unchanged
    build: Text | None = None  # the folder of the user's own build of the engine
    convert: Table = {}
    load: Table = {}
    decode: Table = {}
    env: dict[str, Annotated[str | StrictInt, AfterValidator(str)]] = {}
    tp_plan: dict[str, str] | None = None
    own_mpi: StrictBool = False  # the backend calls MPI_Init, so its ranks need an Open MPI job


@dataclass(frozen=True)
class Diagnostic:
    """A line of `harness doctor`."""

    subject: str
    state: str  # "ok", "broken", or "absent" for what only some runs need
    detail: str


@dataclass(frozen=True)
class NoOptions:
    """Among an engine's `tables`, one that has to stay empty."""


class Converter:
    """The part that makes an artifact of a checkpoint."""

    function: str  # module:function(source, destination, options)
    imports: tuple[str, ...] = ()  # slow ones, which a fork server does ahead
    file_options: tuple[str, ...] = ()  # options of `convert` that name a file
    tool = ""  # with its version, where it is no part of the engine's own package

    def storing(self, dtype: str) -> dict[str, Any]:
        """The `convert` table for an artifact that is stored in this dtype."""
        return {}

    def preparation(self, reference: Path) -> str:
        """What it does to this checkpoint before the engine's own tool gets it, as a sentence of advice."""
        return ""

    def type_name(self, options: Mapping[str, Any]) -> str:
        """`Artifact.type_name`, of what it makes with this `convert` table."""
        return ""

    def serving(self, dtypes: Sequence[str]) -> dict[str, Any]:
        """The `convert` table for one artifact that is to be run in all of these."""
        return next((self.storing(dtype) for dtype in dtypes if dtype != "float32"), {})

    def options_for(self, artifact: Artifact, dtypes: Sequence[str]) -> dict[str, Any]:
        """The `convert` table for a fresh artifact that is stored as this one is, and is run in these dtypes."""
        return self.serving(dtypes)

    def needs(self, shape: Shape, options: EngineOptions) -> Needs:
        return Needs(TORCH_PROCESS + 8 * shape.parameters, disk=4 * shape.parameters)

    def environment(self, options: EngineOptions, base: Environment, index: Index) -> Environment:
        return base


class Rehearsal:
    """A way to run an engine's multi-GPU code on the CPU."""

    note: str  # what that leaves out

    def obstacle(self, dtype: str, ranks: int) -> str:
        return ""


class Sharding:
    """The part that splits a model over ranks."""

    kinds: tuple[Parallel, ...] = tuple(Parallel)
    rehearsal: Rehearsal | None = None

    def obstacle(self, shape: Shape, options: EngineOptions, layout: Layout) -> Obstacle:
        """Why this layout can never work. It is None where it can, or where that is unknown."""
        if layout.parallel is Parallel.EXPERT:
            return self.expert_obstacle(shape, layout.ranks) if shape.experts else "the model has no experts"
        if layout.parallel is Parallel.PIPELINE:
            return self.pipeline_obstacle(shape, layout.ranks)
        return self.tensor_obstacle(shape, options, layout.ranks) if layout.parallel else None

    def tensor_obstacle(self, shape: Shape, options: EngineOptions, ranks: int) -> Obstacle:
        return None

    def expert_obstacle(self, shape: Shape, ranks: int) -> Obstacle:
        return undivided({"experts": shape.experts}, ranks)

    def pipeline_obstacle(self, shape: Shape, ranks: int) -> Obstacle:
        return TooFewLayers(shape.layers) if shape.layers < ranks else None

    def advice(self, shape: Shape, options: EngineOptions) -> str:
        """What `plan` adds to an obstacle of tensor parallel."""
        return ""

    def variables(self, *, rehearsed: bool) -> dict[str, str]:
        """The variables of a sharded cell's workers. Raises `Unsupported` where what they name cannot be had."""
        return {}

    def launcher(self, options: EngineOptions, index: Index) -> Launcher | None:
        """The mpirun for workers that call MPI_Init themselves. Raises `Unsupported`."""
        return open_mpi(index) if options.own_mpi else None

    def diagnostics(self) -> Iterator[Diagnostic]:
        yield from ()


class OneProcess(Sharding):
    kinds = (Parallel.TENSOR,)  # a variant may ask for it, and its cells on several ranks are then skipped

    def __init__(self, title: str) -> None:
        self._title = title

    def tensor_obstacle(self, shape: Shape, options: EngineOptions, ranks: int) -> Obstacle:
        return f"{self._title} runs in one process"


class Installation:
    """The part that finds the library, and installs its other releases. By default it is a Python package."""

    is_an_extra = True  # so a case that needs it is a usage error without it. Otherwise its cells are skipped.

    def __init__(self, package: str = "", *, imports: Sequence[str] = ()) -> None:
        self.package = package  # whose version is the engine's
        self.imports = imports  # the other packages that its cells, or its reading of artifacts, depend on

    @property
    def packages(self) -> list[str]:
        return [name for name in (self.package, *self.imports) if name]

    def check_options(self, options: EngineOptions) -> None:
        if options.build:
            raise ValueError("`build` applies only to an engine that is not a Python package. Use `python`")

    def lacks(self, options: EngineOptions) -> str:
        """What has to be installed before the engine can run, with the command."""
        return ""

    def environment(self, options: EngineOptions, base: Environment) -> Environment:
        return base

    def origin(self, options: EngineOptions, base: Environment) -> str:
        """A sentence on which build is used, where there could be several."""
        return ""

    def releases(self, index: Index, bounds: str = "") -> list[str]:
        """The versions that can be installed, newest first."""
        return index.releases(self.package, bounds)

    def install_build(self, version: str) -> dict[str, str]:
        """Installs a release that is no wheel, and returns the variables by which `environment` finds it."""
        return {}

    def cuda_requirements(self, version: str) -> list[str]:
        """What a release needs beside it on a GPU."""
        return []

    def known_faults(self, version: str) -> Iterator[str]:
        """The faults of a release that a pass on one CPU rank says nothing about."""
        yield from ()


@dataclass(frozen=True)
class UsualVariant:
    """The variant in the cases that `check` and `plan` make."""

    name: str = ""  # by default, the engine's
    dtypes: tuple[str, ...] = ("float32",)


class Engine:
    name = ""  # as a variant's `backend` spells it; the registry sets it
    title = "The backend"
    tasks: tuple[str, ...] = ("decoder", "encoder-decoder", "encoder", "speech")
    backend = ""  # module:Class
    launcher = ""  # module:Class, for an engine that is a server: a `LaunchedServer`, which stands in for the backend
    searches_beams = True
    explainer = "harness.explain.explainer:Explainer"
    fixer = ""  # module:Class, a `Fixer`, for an engine whose artifacts `harness fix` can correct
    converter: Converter | None = None  # none where it runs a checkpoint as it is
    # module:function(artifact, layers, destination), for an engine whose float32 takes 4 bytes a parameter.
    cutter = ""
    runs_files_as_stored = False  # it has no int8 of its own, so that key stands for `QUANTIZED`
    sharding = Sharding()
    installation = Installation(imports=REFERENCE_LIBRARIES)
    usual = UsualVariant()
    takes_tp_plan = True
    takes_mmproj = False
    # A dataclass for each of `load`, `convert` and `decode` whose options it knows without importing its library.
    tables: Mapping[str, type] = {}

    def precision_of(self, dtype: str) -> str:
        """The precision that a variant means by one of its `dtypes`."""
        return QUANTIZED if dtype == QUANTIZED_KEY and self.runs_files_as_stored else dtype

    def recognises(self, path: Path) -> bool:
        """Whether the path is one of its artifacts, sound or not."""
        return False

    def models_among(self, files: Sequence[str]) -> dict[str, list[str]]:
        """Its artifacts among a hub repository's files: the file that stands for each, and all that it needs."""
        return {}

    def path_of(self, file: Path) -> Path:
        """What to open, for the file that stands for an artifact."""
        return file

    def name_of_a_copy(self, path: Path) -> str:
        """A name that suits what its `fixer` writes of this artifact. By default that is a folder."""
        return path.stem if path.is_file() else path.name

    def open(self, path: Path, options: EngineOptions) -> Artifact:
        return Artifact(path)

    def check_options(self, options: EngineOptions) -> None:
        """Raises ValueError for an option that would be ignored."""
        if options.tp_plan is not None and not self.takes_tp_plan:
            raise ValueError(f"{self.title} takes no `tp_plan`")
        if options.mmproj and not self.takes_mmproj:
            raise ValueError(f"{self.title} takes no `mmproj`")
        for name, kind in self.tables.items():
            check_table(self.title, name, getattr(options, name), kind)

    def needs(self, shape: Shape, options: EngineOptions, dtype: str, layout: Layout, device: str) -> Needs:
        """The memory of the largest rank. By default, that of a torch model that is split by its plans."""
        weights = bytes_of(dtype) * _held_by_plan(shape, options, layout)
        if device == "cuda":
            return Needs(TORCH_PROCESS + CUDA_CONTEXT + 4 * shape.largest_tensor, CUDA_CONTEXT + weights)
        return Needs(TORCH_PROCESS + weights)

    def low_memory_options(self, options: EngineOptions) -> dict[str, Any]:
        """The `load` options with which a cell takes less memory, for one that would not fit."""
        return {}

    def first_variant(self, shape: Shape) -> str:
        """The variant's table in the case file that `init` writes."""
        return ""


def _held_by_plan(shape: Shape, options: EngineOptions, layout: Layout) -> int:
    if layout.parallel is Parallel.PIPELINE:
        return shape.held_by_a_stage(layout.ranks)
    styles = shape.tp_plan | (options.tp_plan or {}) if layout.parallel is Parallel.TENSOR else {}
    plan = {name for name, style in styles.items() if style not in _KEEPS_WHOLE}
    if shape.experts % layout.ranks == 0:
        plan |= shape.ep_plan.keys()
    return shape.held(layout.ranks, lambda name: name in plan or name.rpartition(".")[0] in plan)
