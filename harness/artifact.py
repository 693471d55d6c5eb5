"""What a converter or a quantizer wrote: a folder or a file, opened once by its engine."""

import pkgutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.core.finding import Finding
from harness.core.roundings import Address, AsArtifact
from harness.golden.declared import Declared
from harness.golden.golden import Facts, Golden
from harness.golden.sketch import vocabulary_digests
from harness.protocol import Loaded
from harness.support.files import stamp
from harness.weights.source import ChecksummedSource, WeightSource
from harness.weights.types import Kernels

THROUGH_TRANSFORMERS = "harness.tokenizer.base:TransformersTokenizer"


@dataclass(frozen=True)
class TokenizerSource:
    """A tokenizer that an artifact's users turn their text into ids with."""

    opener: str = THROUGH_TRANSFORMERS  # module:Class, a `Tokenizer`
    path: Path | None = None  # none for the reference's own files


class Artifact:
    """The constructor takes the path, and raises HarnessError for a damaged or incomplete artifact.

    The defaults are those of files that no engine knows. Like its engine, it imports no model library.
    """

    # Whether it is rounded and computed in ways of its own, which the noises of a golden say nothing about.
    has_own_rounding = False
    is_read_quickly = False  # reading its weights for each batch takes less time than keeping them in float32
    # Whether the reference's own code runs it, so that in a half precision it has the noise that a golden knows.
    computes_as_the_reference = False
    is_a_tower = False  # it has a vision tower and its projector, and no text model
    is_held_to_activations = False  # whether its scheme is calibrated, or could be
    kernel_options: tuple[str, ...] = ()  # the keys of a variant's `load` table that change its kernels' noise
    # The fields of `AsArtifact` that change that noise too, and that differ from one machine to the next.
    kernels_vary_with: tuple[str, ...] = ()

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def address(self) -> Address:
        return Address(f"{type(self).__module__}:{type(self).__name__}", str(self.path), stamp(self.files()))

    def files(self) -> list[Path]:
        return sorted(self.path.iterdir()) if self.path.is_dir() else [self.path]

    def examined_files(self) -> list[Path]:
        """All that its checks read: its `files`, and any side files that are not among those."""
        return self.files()

    def type_name(self) -> str:
        """What its users call the way that it is stored, such as Q4_K_M, where no dtype says that."""
        return ""

    def precisions(self, device: str) -> list[str]:
        """What `check` runs it in: the most exact precision, and what production would use."""
        return ["float32"]

    def contents(self) -> Loaded | None:
        """The vocabulary, special tokens and settings that its files decide, read without loading it."""
        return None

    def tokenizers(self) -> list[TokenizerSource]:
        return [TokenizerSource()]

    def weights(self) -> WeightSource | None:
        """Raises `Unsupported` where it is stored in a way that the weights link does not cover."""
        return None

    def kernels(self, run: AsArtifact) -> Kernels:
        return Kernels()

    def non_finite(self) -> dict[str, int]:
        """How many of its weights are NaN or infinite, by tensor."""
        return {}

    def mixes_types(self) -> bool:
        """Whether only some of the weights that a converter would round are rounded."""
        return False

    def other_model(self, facts: Facts) -> str:
        """How it is plainly of another model than the reference, if it is."""
        return ""

    def check_prompts(self, golden: Golden) -> None:
        """Raises HarnessError for a prompt that the engine would not run."""

    def model_config(self) -> Path | None:
        """Its Hugging Face config.json, if it has one."""
        return None

    def may_hold(self, tower: str) -> bool:
        """Whether it may have the reference's tower for images or audio, by that tower's key in a config."""
        return True

    def tower(self) -> "Artifact | None":
        """The file with its vision tower, where that is kept apart. Raises HarnessError for a damaged one."""
        return None

    def items(self, reference: Declared, originals: Path | None) -> Iterable[Finding]:
        """Its keys, side files and outputs. `weights`, `tokenizers` and `model_config` cover the rest.

        `originals` is the reference's folder, where that is at hand.
        """
        return []


class ServedByUser(Artifact):
    """An engine's artifact under a user's backend. Its weights are checked, and the rest is the backend's affair."""

    def __init__(self, inner: Artifact) -> None:
        self.path, self._inner = inner.path, inner

    @property
    def address(self) -> Address:
        return self._inner.address

    def weights(self) -> WeightSource | None:
        # Reading weights back takes the reference, which an unrounded artifact can be judged without.
        weights = self._inner.weights()
        return (
            weights if isinstance(weights, ChecksummedSource) or self._inner.precisions("cpu") != ["float32"] else None
        )

    def may_hold(self, tower: str) -> bool:
        return self._inner.may_hold(tower)

    def non_finite(self) -> dict[str, int]:
        return self._inner.non_finite()

    def mixes_types(self) -> bool:
        return self._inner.mixes_types()


def open_address(address: Address) -> Artifact:
    artifact: Artifact = pkgutil.resolve_name(address.opener)(Path(address.path))
    return artifact


def small_files_beside(name: str, files: Sequence[str]) -> list[str]:
    """The configs and the tokenizer in the same folder of a repository, and its pooling's config."""
    folders = (Path(name).parent, Path(name).parent / "1_Pooling")
    return [x for x in files if Path(x).parent in folders and x.endswith((".json", ".txt", ".model", ".spm", ".jinja"))]


def plain_difference(facts: Facts, *, task: str, width: int, vocabulary: Sequence[str]) -> str:
    """`Artifact.other_model`, for one that states these three."""
    if task != facts.task:
        return f"it is of the kind {task}, and the reference is {facts.task}"
    if width != facts.embedding_width:
        return f"its width is {width}, and the reference's is {facts.embedding_width}"
    alike = set(vocabulary_digests(vocabulary, facts.tokens)) & set(facts.vocabulary)
    if alike or abs(len(vocabulary) - facts.tokens) <= facts.tokens // 100:
        return ""
    return f"it has another vocabulary, of {len(vocabulary):,} tokens against {facts.tokens:,}"
