"""The options of a run, each declared once for the commands, pytest and Python."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

from harness.case.hub_names import without_the_site
from harness.core.parallel import Parallel, parse_parallel
from harness.report.superseding import DEFAULT_REPORT_DIR
from harness.support.dtypes import parse_dtype
from harness.support.errors import HarnessError
from harness.support.messages import LIMIT_OPTIONS, flag_of
from harness.support.spelling import nearest
from harness.support.urls import is_url, root_of

DEVICES = ("auto", "cpu", "cuda")
DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Option:
    """How a field is given. Its flag is its name, with - for _."""

    parse: type  # of one value on a command line
    help: str
    metavar: str | None = None
    commas: bool = False  # several values, as A,B
    repeated: bool = False  # several values, by giving the flag again
    pytest_flag: str = ""  # projects and other plugins have a --device, a --timeout and a --strict of their own

    def read(self, value: Any) -> Any:
        """Takes a value as a command line gives it, or as Python does."""
        if self.commas and isinstance(value, str):
            return tuple(part.strip() for part in value.split(",") if part.strip())
        if self.commas or self.repeated:
            return tuple(map(self.parse, [value] if isinstance(value, str | PathLike) else value))
        if isinstance(value, PathLike) and self.parse is str:
            return fspath(value)
        return Path(value) if self.parse is Path else value


def option(default: Any, parse: type, help: str, metavar: str | None = None, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(parse, help, metavar, **more)})


@dataclass(frozen=True, kw_only=True)
class Options:
    @classmethod
    def declared(cls) -> Iterator[tuple[str, Any, Option]]:
        """Each option's name, its default, and how it is given."""
        return ((x.name, x.default, x.metadata["option"]) for x in fields(cls) if "option" in x.metadata)

    @classmethod
    def read(cls, given: Mapping[str, Any], **others: Any) -> Self:
        """Picks this class's options out of `given`. None stands for the default."""
        values = {name: how.read(given[name]) for name, _, how in cls.declared() if given.get(name) is not None}
        return cls(**values, **others)


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    # By default, the size of the MPI job, or 1.
    ranks: int | None = option(None, int, "Run on 1 to N ranks. Starts mpirun.", "N", pytest_flag="--ranks")
    parallel: tuple[Parallel, ...] = option(
        (),
        str,
        "Split in these ways: tensor, expert, pipeline.",
        "KIND[,KIND]",
        commas=True,
        pytest_flag="--harness-parallel",
    )
    dtypes: tuple[str, ...] = option((), str, "Only these dtypes.", "A,B", commas=True)
    variants: tuple[str, ...] = option((), str, "Only these variants.", "A,B", commas=True)
    device: str = option("auto", str, "cuda never falls back.", "auto|cpu|cuda", pytest_flag="--harness-device")
    timeout: float = option(
        DEFAULT_TIMEOUT, float, "Longest wait for a cell's progress.", "SECONDS", pytest_flag="--harness-timeout"
    )
    miniature: bool = option(
        False, bool, "Run a small seeded model of the same architecture.", pytest_flag="--miniature"
    )
    frozen: bool = option(False, bool, "Never record a missing golden.", pytest_flag="--frozen")
    strict: bool = option(False, bool, "Allow no skipped cell, and no accepted gap.", pytest_flag="--harness-strict")
    accept: Sequence[str] = option(
        (),
        str,
        "Accept a gap, by the name that a cannot-tell result gives. Repeatable.",
        "NAME",
        repeated=True,
        pytest_flag="--harness-accept",
    )
    max_memory: int | None = option(
        None,
        str,
        "For all of the run's processes, such as 8GiB. Default: what is free.",
        "SIZE",
        pytest_flag="--harness-max-memory",
    )
    goldens: Path | None = option(None, Path, "Where goldens lie.", "DIR", pytest_flag="--harness-goldens")
    report_dir: Path = option(
        DEFAULT_REPORT_DIR, Path, "Where the report goes.", "DIR", pytest_flag="--harness-report-dir"
    )

    saves_time: bool = True  # a large model is not run if its files are wrong, and otherwise generates less

    def __post_init__(self) -> None:
        if self.max_memory is not None:
            object.__setattr__(self, "max_memory", _bytes_in(self.max_memory))
        if self.ranks is not None and self.ranks < 1:
            raise HarnessError(f"--ranks is {self.ranks}. Give 1 or more.")
        if not self.timeout > 0:
            raise HarnessError(f"--timeout is {self.timeout:g}. Give a number of seconds above 0.")
        if self.device not in DEVICES:
            raise HarnessError(f"--device is {self.device!r}. Choose from: {', '.join(DEVICES)}.")
        for folder in filter(None, (self.report_dir, self.goldens)):
            for file in filter(Path.is_file, (folder, *folder.parents)):
                raise HarnessError(f"{file} is a file, so {folder} cannot be a folder. Name another.")
        try:
            object.__setattr__(self, "dtypes", tuple(dict.fromkeys(map(parse_dtype, self.dtypes))))
        except ValueError as error:
            raise HarnessError(f"--dtypes: {error}") from error
        try:
            object.__setattr__(self, "parallel", tuple(dict.fromkeys(map(parse_parallel, self.parallel))))
        except ValueError as error:
            raise HarnessError(f"--parallel: {error}") from error


@dataclass(frozen=True, kw_only=True)
class CheckOptions(Options):
    """What `check` is given in place of a case file."""

    reference: str
    converted: Path | None = None
    url: str | None = None  # given in place of `converted`
    engine: str | None = option(None, str, "The engine. Default: the one whose artifact CONVERTED is.", "NAME")
    served_model: str | None = option(None, str, "For a URL that serves several models.", "NAME")
    weights: Path | None = option(None, Path, "For a URL: the file or folder that it should be serving.", "PATH")
    allow_reload: bool = option(False, bool, "For a URL: go on where asking would reload or evict a model.")
    heavy: bool = option(False, bool, "For a URL that is not in production: more, longer and wider requests.")
    skip: Sequence[str] = option(
        (), str, "Switch off a probe of a feature that you do not use. Repeatable.", "PROBE", repeated=True
    )
    revision: str | None = option(None, str, "The hub model's branch, tag or commit.", "REV")
    prompts: Path | None = option(None, Path, "A .txt, .jsonl, .csv or .tsv file.", "FILE")
    audio: Sequence[Path] = option((), Path, "For Whisper: WAV, FLAC or MP3. Repeatable.", "FILE|FOLDER", repeated=True)
    images: Sequence[Path] = option(
        (), Path, "PNG, JPEG or WebP, beside the built-in ones. Repeatable.", "FILE|FOLDER", repeated=True
    )
    mmproj: Path | None = option(
        None, Path, "The file with the vision tower. Default: the one beside CONVERTED.", "FILE"
    )
    source_language: str | None = option(None, str, "As the model's tokenizer spells it.", "CODE")
    target_language: str | None = option(None, str, "As the model's tokenizer spells it.", "CODE")
    max_new_tokens: int | None = option(None, int, "The longest output. Default: 24.", "N")
    tokenizer: str | None = option(None, str, "For a checkpoint that lacks one, or its base's rules.", "MODEL")
    long_cap: int | None = option(None, int, "Probe an input of this length, if the model takes it.", "TOKENS")
    trust_remote_code: bool = option(False, bool, "Run code that comes with the model.")
    static: bool = option(False, bool, "Give only what the files show, and run no model.")
    text: Path | None = option(None, Path, "Measure a decoder's KL and perplexity on this text.", "FILE")
    max_kl: float | None = option(None, float, "Fail past this mean KL. Default: 1.", "NATS")
    max_kl_p99: float | None = option(None, float, "Fail past this 99th percentile of KL.", "NATS")
    max_changed_tokens: float | None = option(None, float, "Fail if more top tokens change: 0 to 1.", "SHARE")
    max_perplexity_ratio: float | None = option(None, float, "Fail past this multiple of the reference's.", "RATIO")
    max_changed_outputs: float | None = option(
        None, float, "Fail if more texts, labels or rankings change: 0 to 1.", "SHARE"
    )
    min_cosine: float | None = option(None, float, "Fail below this cosine to the reference. Default: 0.8.", "COSINE")

    @property
    def target(self) -> str:
        return self.url or str(self.converted or "")

    def of(self, target: str | PathLike[str] | None) -> Self:
        """These options for a file or a folder, here or on the hub, or for a server's URL."""
        target = without_the_site(target) if isinstance(target, str) else target
        if not is_url(target):
            return replace(self, converted=None if target is None else Path(target), url=None)
        try:
            return replace(self, converted=None, url=root_of(str(target)))
        except ValueError as error:
            raise HarnessError(f"This cannot be asked: {error}.") from None

    @property
    def limits(self) -> dict[str, float]:
        """By the keys of a case's `limits`."""
        return {key: getattr(self, name) for name, key in LIMIT_OPTIONS.items() if getattr(self, name) is not None}

    def arguments(self) -> Iterator[str]:
        """The command line that gives these again."""
        yield self.reference
        if self.target:
            yield self.target
        for name, _, how in self.declared():
            values = getattr(self, name) if how.repeated else [getattr(self, name)]
            for value in (x for x in values if x is not None and x is not False):
                yield flag_of(name)
                if how.parse is not bool:
                    yield str(value)

    def command_for(self, target: str) -> str:
        """The command that checks another target in the same way."""
        return shlex.join(["harness", "check", *self.of(target).arguments()])


def _bytes_in(given: str | int) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError  # late, so that --help is quick

    with contextlib.suppress(ValidationError, OverflowError):
        if (count := int(TypeAdapter(ByteSize).validate_python(given))) >= 1_000_000:
            return count
    raise HarnessError(f"--max-memory is {given!r}. Give a size with its unit, such as 8GiB.")


def refuse_unknown(given: Mapping[str, Any], *kinds: type[Options]) -> None:
    known = [name for kind in kinds for name, _, _ in kind.declared()]
    for name in given.keys() - known:
        raise HarnessError(f"There is no option {name!r}. {nearest(name, known)}")
