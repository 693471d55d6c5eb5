"""What a case file may say."""

from typing import Annotated, Any, Literal, Self

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, StrictBool, StrictInt, model_validator

from harness import registry
from harness.case.conversations import parse_conversation
from harness.core.check import ModelCheck
from harness.core.conclude.known_faults import Declaration
from harness.core.conclude.sizes import DEFAULT_LIMITS
from harness.core.finding import Link, Verdict
from harness.core.inputs import Prompt
from harness.core.parallel import Layout, Parallel, parse_parallel
from harness.engine import Engine, EngineOptions
from harness.support.dtypes import parse_dtype
from harness.support.spelling import nearest
from harness.support.tables import Section, Table, Text, not_blank
from harness.support.urls import root_of

MOST_NEW_TOKENS = 4096
SHORTEST_LONG_CAP, MOST_LONG_CAP = 128, 131_072


def parse_probe(text: str) -> str:
    if text not in (names := registry.probe_names()):
        raise ValueError(f"{text!r} is not a probe. {nearest(text, names)}")
    return text


def _parse_feature(text: str) -> str:
    """A probe may be switched off only if it tests a feature that users can do without."""
    names = sorted({probe.name for check in registry.checks() for probe in check.probes if probe.is_a_feature})
    if parse_probe(text) not in names:
        raise ValueError(f"the probe {text!r} tests the model itself. `skip` takes: {', '.join(names)}")
    return text


def _specifier(text: str) -> str:
    try:
        return str(SpecifierSet(f"=={text}" if text[:1].isdigit() else text))
    except InvalidSpecifier:
        raise ValueError(f"{text!r} is not a range of versions, such as '>=4.7,<4.9.2'") from None


def _has_a_unit(size: ByteSize) -> ByteSize:
    if size < 1_000_000:
        raise ValueError(f'that is {int(size)} bytes. Give a unit, as in "30 GiB"')
    return size


_one_or_many = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
_distinct = AfterValidator(lambda values: list(dict.fromkeys(values)))
Dtypes = Annotated[list[Annotated[str, AfterValidator(parse_dtype)]], _one_or_many, _distinct]
Kinds = Annotated[list[Annotated[Parallel, BeforeValidator(parse_parallel)]], _one_or_many, _distinct]
Texts = Annotated[list[Text], _one_or_many]


class ReferenceTable(Section):
    model: Text | None = None
    revision: Text | None = None
    tokenizer: Text | None = None  # for a checkpoint that was saved without one
    architecture: Table | None = None
    seed: StrictInt = 0
    recipe: Annotated[StrictInt, Field(ge=1, le=2)] = 1  # of a seeded model's weights: in float32, or in bfloat16
    trust_remote_code: StrictBool = False
    large: StrictBool = False  # pytest runs its miniature, unless given --full-size

    @model_validator(mode="after")
    def _name_a_model(self) -> Self:
        if self.architecture is not None and not isinstance(self.architecture.get("model_type"), str):
            raise ValueError('`architecture` needs a `model_type`, such as "llama"')
        if not self.model and not self.architecture:
            raise ValueError("give a `model`, an `architecture`, or both")
        return self


def parse_prompt(value: Any) -> Prompt:
    """Text, a pair of texts, or a conversation: a list of messages, bare or in a request."""
    if isinstance(value, str):
        return not_blank(value)
    is_a_pair = isinstance(value, dict) and "text_pair" in value
    for key in value.keys() - {"text", "text_pair"} if is_a_pair else ():
        raise ValueError(f"the key {key!r} would not be used. Remove it")
    pair = [value.get("text"), value["text_pair"]] if is_a_pair else value
    if isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair):
        return {"text": not_blank(pair[0]), "text_pair": not_blank(pair[1])}
    return parse_conversation(pair)


Prompts = list[Annotated[Any, AfterValidator(parse_prompt)]]


class InputsTable(Section):
    prompts: Annotated[Prompts, _one_or_many, Field(min_length=1)] | None = None
    file: Text | None = None
    text: Text | None = None  # a file, to measure quality on
    audio: Texts = []
    images: Texts = []
    source_language: Text | None = None
    target_language: Text | None = None
    max_new_tokens: Annotated[StrictInt, Field(ge=1, le=MOST_NEW_TOKENS)] = 24
    long_cap: Annotated[StrictInt, Field(ge=SHORTEST_LONG_CAP, le=MOST_LONG_CAP)] = 1024

    @model_validator(mode="after")
    def _have_one_source(self) -> Self:
        if len(given := [f"`{key}`" for key in ("prompts", "file", "audio") if getattr(self, key)]) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        return self


class Limits(Section):
    mean_kl: Annotated[float, Field(ge=0)] | None = None
    kl_p99: Annotated[float, Field(ge=0)] | None = None
    changed_tokens: Annotated[float, Field(ge=0, le=1)] | None = None
    perplexity_ratio: Annotated[float, Field(ge=1)] | None = None
    changed_outputs: Annotated[float, Field(ge=0, le=1)] | None = None
    min_cosine: Annotated[float, Field(ge=-1, le=1)] | None = None
    host_memory: Annotated[ByteSize, AfterValidator(_has_a_unit)] | None = None  # of one rank

    @property
    def on_quality(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True, exclude={"host_memory"})


class KnownFault(Section):
    verdict: Literal["oom", "hang", "crash", "degenerate", "tp-drift", "drift", "mismatch", "over-limit"]
    reason: Text
    link: str = ""
    versions: dict[str, Annotated[str, AfterValidator(_specifier)]] = {}
    dtypes: Dtypes = []
    ranks: Annotated[list[StrictInt], _one_or_many] = []
    parallel: Kinds = []
    probes: Annotated[list[Annotated[str, AfterValidator(parse_probe)]], _one_or_many] = []
    devices: Annotated[list[Literal["cpu", "cuda"]], _one_or_many] = []
    # Its size, as results print it.
    mean_kl: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    min_cosine: Annotated[float, Field(ge=-1, le=1)] | None = None

    def declaration(self, *, layout: Layout, device: str, versions: dict[str, str]) -> Declaration:
        """The fault as it is declared for a cell that ran there, with these libraries."""
        holds_here = (
            (layout.ranks > 1 or self.verdict != "tp-drift")
            and (layout.ranks in self.ranks or not self.ranks)
            and (layout.parallel in self.parallel or not self.parallel)
            and (device in self.devices or not self.devices)
            and all(
                package in versions and SpecifierSet(wanted).contains(versions[package], prereleases=True)
                for package, wanted in self.versions.items()
            )
        )
        unused = sorted(self.versions.keys() - versions.keys())
        of_text = [x for x in registry.checks() if isinstance(x, ModelCheck) and x.link is not Link.IMAGES]
        of_output = {probe.name for check in of_text for probe in check.probes}
        given = Verdict(self.verdict), self.reason, self.link, self.probes, self.dtypes
        sizes = self.model_dump(include=set(DEFAULT_LIMITS), exclude_none=True)
        return Declaration(*given, holds_here, unused, not of_output.isdisjoint(self.probes), sizes)


class Variant(EngineOptions):
    backend: Text
    url: Annotated[Text, AfterValidator(root_of)] | None = None  # of a running server, whose weights `path` may name
    served_model: Text | None = None
    allow_reload: StrictBool = False
    heavy: StrictBool = False  # its server is not in production, and may be put under load
    dtypes: Annotated[Dtypes, Field(min_length=1)] = ["float32"]
    parallel: Kinds = []
    tensor_parallel: StrictBool = False  # short for "tensor" in `parallel`
    limits: Limits = Limits()
    xfail: Annotated[list[KnownFault], _one_or_many] = []
    skip: Annotated[list[Annotated[str, AfterValidator(_parse_feature)]], _one_or_many] = []  # probes to leave out
    accept: Texts = []  # the gaps that it may have, by the names that results give them

    @property
    def engine(self) -> Engine:
        return registry.find(self.backend)

    @property
    def expects_images(self) -> bool:
        """Whether it names an mmproj file, or declares a fault in the handling of images."""
        of_images = {probe.name for check in registry.checks() if check.link is Link.IMAGES for probe in check.probes}
        return bool(self.mmproj) or any(of_images.intersection(known.probes) for known in self.xfail)

    @property
    def kinds(self) -> list[Parallel]:
        """The ways in which it is split."""
        return [x for x in Parallel if x in self.parallel or (x is Parallel.TENSOR and self.tensor_parallel)]

    @property
    def converts(self) -> bool:
        return self.engine.converter is not None and not (self.path or self.url)

    @model_validator(mode="before")
    @classmethod
    def _take_a_server_as_it_is(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "url" not in values:
            return values
        of_ranks = {"parallel", "tensor_parallel", "tp_plan", "own_mpi"}
        for key in values.keys() & {"python", "convert", "decode", "env", *of_ranks}:
            raise ValueError(f"the server at a `url` is running already, so `{key}` would change nothing")
        if "mmproj" in values and "path" not in values:
            raise ValueError("with a `url`, `mmproj` belongs to the file that the server has. Name that file too")
        if "load" in values and "path" not in values:
            raise ValueError("with a `url`, `load` says how the server runs the file in `path`, and needs that")
        return values | {"backend": registry.SERVER}  # with a `path`, it becomes that file's engine

    @model_validator(mode="after")
    def _use_every_option(self) -> Self:
        if not self.url and (self.served_model or self.allow_reload or isinstance(self.engine, registry.RunningServer)):
            raise ValueError("a running server needs a `url`")
        if self.url:
            return self
        if self.heavy and not self.engine.launcher:
            raise ValueError("`heavy` applies only to a server")
        if self.tp_plan is not None and Parallel.TENSOR not in self.kinds:
            raise ValueError('`tp_plan` needs `tensor_parallel = true`, or "tensor" in `parallel`')
        for kind in (kind for kind in self.parallel if kind not in self.engine.sharding.kinds):
            able = [name for name, engine in registry.engines().items() if kind in engine.sharding.kinds]
            raise ValueError(f"{self.engine.title} has no {kind} parallel. These engines do: {', '.join(able)}")
        if self.convert and not self.converts:
            raise ValueError("`convert` applies only to a backend that has a converter, and only without `path`")
        self.engine.installation.check_options(self)
        self.engine.check_options(self)
        return self


class CaseFile(Section):
    reference: ReferenceTable
    inputs: InputsTable = InputsTable()
    limits: Limits = Limits()
    variants: Annotated[dict[str, Variant], Field(min_length=1)]

    @model_validator(mode="after")
    def _have_plain_names(self) -> Self:
        for name in self.variants:
            if "," in name or not name or name != name.strip():
                raise ValueError(f"--variants could not select the variant {name!r}. Rename it")
        return self
