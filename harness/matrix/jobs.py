"""A matrix file: named jobs, each with its cases, its axes and its options."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt, ValidationError

from harness.case.case import Case, find_case
from harness.case.options import Settings
from harness.case.reading import read_toml
from harness.case.schema import Dtypes, Kinds, Texts
from harness.matrix.versions import Axes, parse_axes
from harness.support.errors import HarnessError
from harness.support.spelling import nearest
from harness.support.tables import Section, explain_invalid


class JobTable(Section):
    cases: Annotated[Texts, Field(min_length=1)]
    vary: dict[str, Annotated[Texts, Field(min_length=1)]] = {}
    runner: Texts = ["ubuntu-latest"]  # the labels of the CI machine that it needs
    ranks: Annotated[StrictInt, Field(ge=1)] | None = None
    parallel: Kinds | None = None
    dtypes: Dtypes | None = None
    variants: Texts | None = None
    device: Literal["auto", "cpu", "cuda"] | None = None
    miniature: StrictBool | None = None
    frozen: StrictBool | None = None
    strict: StrictBool | None = None


class MatrixFile(Section):
    jobs: Annotated[dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], JobTable], Field(min_length=1)]


@dataclass(frozen=True)
class MatrixJob:
    name: str
    cases: list[Case]
    axes: Axes
    settings: Settings
    runner: tuple[str, ...] = ()


def load_jobs(path: Path, names: list[str], settings: Settings) -> list[MatrixJob]:
    """What the command line sets counts over what a job sets."""
    try:
        tables = MatrixFile.model_validate(read_toml(path)).jobs
    except ValidationError as error:
        raise HarnessError(f"{path}: {explain_invalid(error)}") from error
    for name in set(names) - set(tables):
        raise HarnessError(f"{path} has no job {name!r}. {nearest(name, list(tables))}")
    given = {key: value for key, value in vars(settings).items() if value != getattr(Settings(), key)}
    return [
        MatrixJob(
            name,
            [find_case(str(path.parent / case) if case.endswith(".toml") else case) for case in table.cases],
            parse_axes(table.vary.items(), path.parent),
            replace(settings, **table.model_dump(exclude={"cases", "vary", "runner"}, exclude_none=True) | given),
            tuple(table.runner),
        )
        for name, table in tables.items()
        if name in (names or tables)
    ]
