"""The light half of an engine: all that the coordinator knows of a library that runs models.

It imports no model library. The heavy half (the backend and the converter) is named here and imported by workers.
The defaults are those of a user's bare backend.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.wire.shape import CUDA_CONTEXT, TORCH_PROCESS, Needs, Shape, bytes_of

if TYPE_CHECKING:
    from harness.case.schema import Variant
    from harness.cluster.task import Environment
    from harness.install.index import Index
    from harness.protocol import Loaded
    from harness.trace.checksums import StoredTensor
    from harness.trace.golden import Golden

CONVERTER, RUNTIME = "converter", "runtime"  # the roles of a package that does both

_KEEPS_WHOLE = ("replicate", "local_params", "sequence_parallel", "replicated_with_grad_allreduce", "all_reduce")


def extra_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in the harness\'s checkout'


class Engine:
    name = ""  # as a variant's `backend` spells it
    title = "The backend"
    package = ""  # whose version is the engine's
    variant_name = ""  # in the cases that `check`, `plan` and `init` make; by default its name
    dtypes: tuple[str, ...] = ("float32",)  # the usual ones, for `plan MODEL`

    tasks: tuple[str, ...] = ("decoder", "encoder-decoder", "encoder", "speech")

    backend = ""  # module:Class
    converter = ""  # module:function(source, destination, options); none where it runs a checkpoint as it is
    weight_reader = ""  # module:Class, a WeightReader, where only the artifact can say how its weights were rounded
    own_tokenizer = ""  # module:Class, an OwnTokenizer
    explainer = "harness.explain.explainer:Explainer"
    converter_imports: tuple[str, ...] = ()  # slow ones, which a fork server does ahead
    file_options: tuple[str, ...] = ()  # options of `convert` that name a file

    needs_torch = True  # false where a cell imports neither torch nor transformers
    is_reference = False
    rounds_at_load = False  # so that one artifact serves every dtype
    takes_a_build = False  # it is no Python package: `install` and `releases` serve a matrix, and `build` a variant
    reads_tokenizer = False  # whether a variant's `path` has a Hugging Face tokenizer
    loads_twice = False  # whether two copies of a model in one process leave each other alone
    own_mpi = False  # whether its ranks call MPI_Init, and so need an Open MPI job
    rehearsal_note = ""  # where its multi-GPU code can run on the CPU: what that leaves out

    # Variants and artifacts

    def converts(self, variant: Variant) -> bool:
        return bool(self.converter) and not variant.path

    def check_variant(self, variant: Variant) -> None:
        """Raises ValueError for an option that would be ignored."""
        if variant.convert and not self.converts(variant):
            raise ValueError("`convert` applies only to a backend that has a converter, and only without `path`")
        if variant.build and not self.takes_a_build:
            raise ValueError("`build` applies only to an engine that is not a Python package. Use `python`")

    def lacks(self, variant: Variant | None = None) -> str:
        """What has to be installed before it can run, with the command."""
        return ""

    def storing(self, dtype: str) -> dict[str, Any]:
        """The `convert` table for an artifact that is to be run in this dtype."""
        return {}

    def files(self, path: Path) -> list[Path]:
        """All that make up an artifact."""
        return sorted(path.iterdir()) if path.is_dir() else [path]

    def recognises(self, path: Path) -> bool:
        """Whether the path is one of its artifacts, sound or not."""
        return False

    def check_artifact(self, path: Path) -> None:
        """Raises HarnessError for one that is damaged or incomplete."""

    def other_model(self, path: Path, golden: Golden) -> str:
        """How the artifact is plainly of another model than the golden, if it is."""
        return ""

    def check_prompts(self, path: Path, golden: Golden) -> None:
        """Raises HarnessError for a prompt that the engine would not run."""

    def dtypes_for(self, path: Path, device: str) -> list[str]:
        """What `check` runs an artifact in: the most exact dtype, and what production would use."""
        return ["float32"]

    def contents(self, path: Path) -> Loaded | None:
        """What an artifact's files decide, read without loading it."""
        return None

    def has_copied_tokenizer(self, path: Path) -> bool:
        """Whether Hugging Face's tokenizer files lie in an artifact, for its users and not for the engine."""
        return False

    def notes_on(self, path: Path, config: Mapping[str, Any]) -> list[str]:
        """Where an artifact departs from the reference's config in a way that changes no output."""
        return []

    def non_finite(self, path: Path) -> dict[str, int]:
        """An artifact's weights that are NaN or infinite, by tensor."""
        return {}

    def stored_tensors(self, path: Path, variant: Variant) -> list[StoredTensor] | None:
        """For the weights link, mapped and not read. None where the link cannot judge them."""
        return None

    def is_mixed(self, path: Path) -> bool:
        """Whether only some of the weights that a converter would round are rounded."""
        return False

    # Planning

    def obstacle(self, shape: Shape, variant: Variant, ranks: int) -> str:
        """Why more than one rank can never work at this degree. Nothing where it can, or where that is unknown."""
        return ""

    def sharding_advice(self, shape: Shape, variant: Variant) -> str:
        return ""

    def needs(self, shape: Shape, variant: Variant, dtype: str, ranks: int, device: str) -> Needs:
        """By default, those of a torch model that is split by its plan."""
        plan = {name for name, style in (shape.tp_plan | (variant.tp_plan or {})).items() if style not in _KEEPS_WHOLE}
        if shape.experts % ranks == 0:
            plan |= shape.ep_plan.keys()
        weights = bytes_of(dtype) * shape.held(ranks, lambda name: name in plan or name.rpartition(".")[0] in plan)
        if device == "cuda":
            return Needs(TORCH_PROCESS + CUDA_CONTEXT + 4 * shape.largest_tensor, CUDA_CONTEXT + weights)
        return Needs(TORCH_PROCESS + weights)

    def conversion_needs(self, shape: Shape, variant: Variant) -> Needs:
        """A converter holds the whole model, and beside it the layers that it fuses or rounds."""
        stored = shape.parameters * bytes_of(self.stored_dtype(shape, variant))
        return Needs(TORCH_PROCESS + shape.parameters * bytes_of(shape.checkpoint_dtype) + stored // 2, disk=stored)

    def stored_dtype(self, shape: Shape, variant: Variant) -> str:
        return shape.checkpoint_dtype

    def cannot_rehearse(self, dtype: str, ranks: int) -> str:
        return ""

    def sharding_variables(self, *, rehearsed: bool) -> dict[str, str]:
        """For the workers of a sharded cell. Raises `Unsupported` where what they name cannot be had."""
        return {}

    # Versions

    def environment(self, variant: Variant, base: Environment, role: str, index: Index) -> Environment:
        """What its converter or its runtime needs beyond the libraries of `base`."""
        return base

    def releases(self) -> list[str]:
        """Newest first."""
        raise NotImplementedError

    def install(self, version: str) -> dict[str, str]:
        """The variables by which `environment` finds that release. Raises `CannotInstall`."""
        raise NotImplementedError

    def cuda_requirements(self, versions: Mapping[str, str]) -> list[str]:
        """What a release needs beside it on a GPU."""
        return []

    def known_faults(self, version: str) -> Iterator[str]:
        """Those of a release that a pass on one CPU rank says nothing about."""
        yield from ()

    # `init`

    def first_variant(self, shape: Shape) -> str:
        """Its table in a new case file. Empty for none."""
        return ""
