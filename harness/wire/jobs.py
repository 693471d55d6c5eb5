"""Every kind of job, with its arguments and its result. Paths are strings, and the files that a job writes
lie in its worker's folder."""

from dataclasses import dataclass, field
from typing import Any

from harness.protocol import Loaded
from harness.trace.answers import Transcript
from harness.trace.declared import Declared
from harness.trace.golden import Provenance
from harness.wire.messages import Job
from harness.wire.shape import Shape

Prompt = str | list[dict[str, str]] | dict[str, str]  # a text, a conversation, or `text` and `text_pair`
Config = dict[str, Any]
Row = dict[str, list[int]]  # a request's prompt, target and token types
BACKEND_ENTRY_POINTS = "harness.backends"


@dataclass(frozen=True)
class Address:
    """What a worker needs to open an artifact, or a tokenizer."""

    opener: str  # module:Class, which takes the path
    path: str


@dataclass(frozen=True)
class BackendName:
    name: str  # as the variant has it
    location: str = ""  # module:Class, for an engine's backend. A user's is found by its name.
    engines: tuple[str, ...] = ()  # their names, for the message about a mistyped one


@dataclass(frozen=True)
class Fetched:
    path: str
    revision: str | None
    fingerprint: dict[str, str]
    assembled: bool = False  # from several sources, in the cache
    is_merged: bool = False


@dataclass(frozen=True, kw_only=True)
class Fetch(Job[Fetched]):
    module = "fetch"
    model: str
    local: bool
    revision: str | None
    weights: bool
    digests: str  # a folder that remembers files' hashes
    assembled: str  # how the path starts of a model that is put together, with another tokenizer or an adapter
    tokenizer: str | None = None  # a folder, or a hub id


@dataclass(frozen=True, kw_only=True)
class Describe(Job[Shape]):
    module = "describe"
    config: Config
    path: str | None  # of a model that brings its own code


@dataclass(frozen=True, kw_only=True)
class FindUnreadKeys(Job[list[str]]):
    module = "unread_keys"
    config: Config


@dataclass(frozen=True, kw_only=True)
class CheckQuantizer(Job[None]):
    module = "quantizer"
    config: Config


@dataclass(frozen=True, kw_only=True)
class Seed(Job[None]):
    module = "seed"
    config: Config
    miniature: bool
    seed: int
    recipe: int = 1
    start: int | None = None


@dataclass(frozen=True, kw_only=True)
class RecordingInputs:
    prompts: list[Prompt]
    own_prompts: bool  # and not the built-in ones
    max_new_tokens: int
    long_cap: int
    seeded: bool
    audio: list[str] = field(default_factory=list)
    source_language: str | None = None
    target_language: str | None = None
    for_servers: bool = False


@dataclass(frozen=True, kw_only=True)
class RecordGolden(Job[None]):
    module = "record"
    path: str
    inputs: RecordingInputs
    provenance: Provenance  # the worker adds its versions and its device
    every_noise: bool  # or only float32's
    checksums: bool = True  # of the weights
    beams: bool = True
    static: bool = False  # the model is not run, so the golden has only what its files say


@dataclass(frozen=True, kw_only=True)
class CompareTokenizers(Job[tuple[list[tuple[str, str]], list[dict[str, Any]]]]):
    """Returns each way in which a tokenizer differs from the reference's, with an example; and its items."""

    module = "tokenizers"
    tokenizer: Address
    title: str  # what messages call it
    reference: str
    prompts: list[Prompt]
    recorded: list[list[int]]  # the prompts' ids in the golden
    languages: tuple[str | None, str | None]  # of the source, and of the target
    end_ids: list[int]
    tokens: int  # how many the model has: converters drop those past it


@dataclass(frozen=True, kw_only=True)
class Convert(Job[None]):
    module = "convert"
    converter: str  # module:function
    path: str
    options: Config


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """A way to round the reference."""

    computing: bool = False  # activations are rounded too, and not only the stored weights
    routes: str = ""  # the file with the routes that a mixture is to take then, if not the golden's


@dataclass(frozen=True, kw_only=True)
class BuiltInNoise(Rounding):
    name: str


@dataclass(frozen=True, kw_only=True)
class ByRecipe(Rounding):
    recipe: dict[str, str]  # the storage of each tensor that is rounded


@dataclass(frozen=True, kw_only=True)
class BackendsPrecision(Rounding):
    backend: BackendName
    name: str


@dataclass(frozen=True, kw_only=True)
class AsArtifact(Rounding):
    """The reference takes the artifact's own weights."""

    artifact: Address
    stamp: str  # of its files, so that a kept result is not taken for other files at the same path
    options: Config = field(default_factory=dict)  # the variant's `load` table, which bears on the kernels
    saturates: bool = False


@dataclass(frozen=True, kw_only=True)
class RunRounded(Job[None]):
    module = "rounded"
    path: str
    golden: str
    rounding: Rounding
    searches: bool  # whether the beams are searched again


@dataclass(frozen=True, kw_only=True)
class RecordPassages(Job[None]):
    module = "passages"
    path: str
    golden: str
    text: str


@dataclass(frozen=True, kw_only=True)
class FindHead(Job[None]):
    module = "head"
    path: str
    golden: str


@dataclass(frozen=True, kw_only=True)
class ReadDeclared(Job[Declared]):
    module = "declared"
    path: str


@dataclass(frozen=True, kw_only=True)
class AddChecksums(Job[None]):
    """Writes the golden again, with its record of the weights."""

    module = "checksums"
    path: str
    golden: str


@dataclass(frozen=True, kw_only=True)
class CompareWeights(Job[list[dict[str, Any]]]):
    module = "weights"
    path: str
    golden: str
    artifact: Address
    is_merged: bool = False  # the reference is, from an adapter


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How a cell loads its model."""

    backend: BackendName
    golden: str
    path: str
    dtype: str
    tp_plan: dict[str, str] | None
    options: Config
    decode: Config
    own_files: bool  # and not the reference's
    cpu_will_do: bool
    routes: str = ""  # the file with a mixture's expected routes, if not the golden's


@dataclass(frozen=True, kw_only=True)
class Measured:
    device: str
    lacks_cuda: str  # why it is not the device that was asked for
    gpu: str | None
    device_bytes: int | None
    load_peak_bytes: int
    resident_bytes: int
    load_seconds: float
    probe_seconds: float
    precisions: tuple[str, ...]  # the names of those that the backend brings itself


@dataclass(frozen=True, kw_only=True)
class RunProbes(Job[Measured]):
    module = "cell"
    loading: Loading
    only: tuple[str, ...] = ()  # by default, every probe
    saves_time: bool = False  # it leaves out the requests that cost most and show least
    passages: str = ""  # the file with the reference's run over the case's text


@dataclass(frozen=True)
class ServerRank:
    loaded: Loaded
    curve: list[tuple[float, int]]  # seconds, anonymous bytes


@dataclass(frozen=True)
class Asked:
    """All that a server answered, or else the verdict on why it did not."""

    heard: Transcript | None
    verdict: str = ""
    reason: str = ""
    log: str = ""
    ranks: list[ServerRank] = field(default_factory=list)  # of a server that the harness has started


@dataclass(frozen=True, kw_only=True)
class AskServer(Job[Asked]):
    module = "server"
    loading: Loading
    url: str  # of a running server
    model: str | None
    launcher: str  # or else module:Class, which starts one
    dialects: tuple[str, ...]
    timeout: float  # of one request
    memory_limit: int | None


@dataclass(frozen=True, kw_only=True)
class Timing:
    seconds: list[float]  # of each request
    tokens: int  # generated, or read by an encoder
    peak_bytes: int


@dataclass(frozen=True, kw_only=True)
class TimeRequests(Job[Timing]):
    module = "timing"
    keeps_threads = True  # or two rows could be timed on different numbers
    loading: Loading


@dataclass(frozen=True, kw_only=True)
class CheckConformance(Job[dict[str, str]]):
    """Returns each rule of the protocol, and how the backend breaks it, if it does."""

    module = "conformance"
    loading: Loading


@dataclass(frozen=True, kw_only=True)
class TryBackend(Job[str]):
    """Returns why it cannot use the GPU, if it cannot."""

    module = "doctor"
    backend: BackendName


@dataclass(frozen=True, kw_only=True)
class WatchActivations(Job[list[tuple[str, float]]]):
    module = "activations"
    path: str
    golden: str


@dataclass(frozen=True, kw_only=True)
class VaryOptions(Job[None]):
    module = "options"
    path: str
    golden: str
    entries: list[str]
    rounding: Rounding | None


@dataclass(frozen=True, kw_only=True)
class WatchModules(Job[None]):
    module = "modules"
    loading: Loading
    entry: str


@dataclass(frozen=True, kw_only=True)
class Shrunk:
    """The smallest input that still fails."""

    rows: list[Row]  # one batch
    entries: list[str]  # where the rows come from
    wrong_row: int = 0
    before: list[Row] = field(default_factory=list)  # to be served first
    raised: str = ""  # the kind of exception, where that is the fault
    error: float = 0  # before it was shrunk
    first_row: float | None = None  # its error, where the batch is one request twice and the second goes wrong
    onset: float = 0  # at the shortest length that fails
    shorter: float | None = None  # the error with one token less
    length: int = 0
    past: str = ""  # the model's own limit at that length
    mode: str = ""
    limit: float = 0
    features: bytes = b""  # for speech, as a .npy file


@dataclass(frozen=True, kw_only=True)
class Shrink(Job[Shrunk | None]):
    module = "shrink"
    loading: Loading
    reference: str
    rounding: Rounding | None
    entries: list[str]
    mode: str
    limit: float
