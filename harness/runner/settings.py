"""The options of a run, the same from every way in."""

from dataclasses import dataclass
from pathlib import Path

from harness.case.schema import parse_dtype
from harness.errors import HarnessError
from harness.superseding import DEFAULT_REPORT_DIR

DEVICES = ("auto", "cpu", "cuda")
DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    ranks: int | None = None  # none: the size of the MPI job, or 1
    dtypes: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()
    device: str = "auto"
    timeout: float = DEFAULT_TIMEOUT
    miniature: bool = False
    frozen: bool = False
    strict: bool = False
    goldens: Path | None = None
    report_dir: Path = DEFAULT_REPORT_DIR

    def __post_init__(self) -> None:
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


def comma_list(text: str | None) -> tuple[str, ...]:
    return tuple(part.strip() for part in (text or "").split(",") if part.strip())
