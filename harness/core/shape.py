"""A model's sizes, and the memory and disk that follow from them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from harness.support.dtypes import QUANTIZED
from harness.support.spelling import counted, in_ranges

# A worker before it loads, with room for a batch's logits. tests/runner/test_needs.py holds them to real runs.
TORCH_PROCESS = 400 << 20
LIGHT_PROCESS = 120 << 20
CUDA_CONTEXT = 600 << 20
MOST_LOGITS = 1 << 25  # of one batch: 128 MiB in float32
LARGE = 300_000_000  # parameters from which a run takes minutes
LAYER_COUNTS: tuple[str, ...] = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
LAYER_COUNTS += ("num_decoder_layers", "encoder_layers", "decoder_layers")

_STREAMING = 200 << 20  # the blocks in flight, and a batch's activations
_LONGEST_BATCH = 512  # positions, of the built-in inputs


@dataclass(frozen=True)
class Needs:
    """The memory and disk that one rank needs, in bytes."""

    host: int = 0
    device: int = 0
    disk: int = 0


@dataclass(frozen=True, kw_only=True)
class Shape:
    model_type: str
    task: str
    heads: int
    kv_heads: int
    experts: int
    width: int
    ffn: int
    vocabulary: int
    checkpoint_dtype: str
    checkpoint_bytes: int
    tensors: dict[str, int]  # elements by name, with * for a layer's number
    largest_tensor: int
    largest_piece: int  # the most values that streaming reads at once, such as one expert's
    streamable: bool
    layers: int
    first_layers: int  # the fewest that have a layer of each kind
    products_a_position: int
    tp_plan: dict[str, str]  # transformers' own, or ours for T5
    ep_plan: dict[str, str]  # transformers' own, for expert parallel
    has_stages: bool  # transformers can split it by its layers

    @property
    def parameters(self) -> int:
        return sum(self.tensors.values())

    @property
    def is_large(self) -> bool:
        return self.parameters >= LARGE

    @property
    def largest_linear(self) -> int:
        """The values of the largest matrix in a layer. A quantized checkpoint's is dequantized whole."""
        return self.width * max(self.ffn, self.width)

    @property
    def logits_bytes(self) -> int:
        return 4 * min(MOST_LOGITS, _LONGEST_BATCH * self.vocabulary)

    @property
    def cache_bytes_a_token(self) -> int:
        return 2 * 4 * self.layers * self.width * self.kv_heads // max(self.heads, 1)

    @property
    def kept_bytes(self) -> int:
        """Of a worker that holds the reference in float32, and rounds it."""
        return LIGHT_PROCESS + 3 * self.logits_bytes + 4 * (self.parameters + 2 * self.largest_tensor)

    @property
    def streaming_bytes(self) -> int:
        return LIGHT_PROCESS + _STREAMING + 3 * self.logits_bytes + 24 * self.largest_piece

    def streams(self, room: int) -> bool:
        """A model is kept only if that leaves half of the room to the files' pages, and to other workers."""
        return self.streamable and self.kept_bytes > max(room // 2, self.streaming_bytes)

    def reference_bytes(self, room: int) -> int:
        return self.streaming_bytes if self.streams(room) else self.kept_bytes

    def cut_down(self, layers: int) -> "Shape":
        tensors = {name: x * layers // self.layers if ".*." in name else x for name, x in self.tensors.items()}
        return replace(self, tensors=tensors, layers=layers)

    def held(self, ranks: int, is_split: Callable[[str], bool]) -> int:
        """The parameters on one rank."""
        return sum(math.ceil(count / ranks) if is_split(name) else count for name, count in self.tensors.items())

    def held_by_a_stage(self, stages: int) -> int:
        """The parameters on the largest stage of a pipeline: its layers, and the embedding or the output layer."""
        inside = sum(count for name, count in self.tensors.items() if ".*." in name)
        *small, largest = sorted(count for name, count in self.tensors.items() if ".*." not in name)
        return inside * math.ceil(self.layers / stages) // self.layers + largest + sum(x for x in small if x < largest)


def bytes_of(dtype: str) -> int:
    if dtype == QUANTIZED or dtype.startswith("int8"):
        return 1
    return 2 if dtype.endswith("16") else 4


@dataclass(frozen=True)
class Undivided:
    """A count of heads, experts or columns that does not divide over the ranks."""

    what: str  # in the plural
    count: int

    def over(self, *ranks: int) -> str:
        subject = f"1 {self.what[:-1]} does" if self.count == 1 else f"{self.count} {self.what} do"
        return f"{subject} not divide over {in_ranges(ranks)} ranks"


@dataclass(frozen=True)
class TooFewLayers:
    count: int

    def over(self, *ranks: int) -> str:
        return f"{counted(self.count, 'layer')} cannot fill {in_ranges(ranks)} stages"


Obstacle = Undivided | TooFewLayers | str | None  # why a number of ranks can never work


def undivided(counts: Mapping[str, int], ranks: int) -> Undivided | None:
    return next((Undivided(what, count) for what, count in counts.items() if count % ranks), None)


def obstacle_text(obstacle: Undivided | TooFewLayers | str, *ranks: int) -> str:
    return obstacle if isinstance(obstacle, str) else obstacle.over(*ranks)
