"""The options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.superseding import DEFAULT_REPORT_DIR

if TYPE_CHECKING:
    from harness.api import Check
    from harness.runner.settings import Settings

Cases = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CASE]...", help="A name in ./cases, a case file, or a shipped case. Default: ./cases."),
]
Ranks = Annotated[int | None, typer.Option(metavar="N", help="Run every degree from 1 to N. Starts mpirun.")]
Dtypes = Annotated[str | None, typer.Option(metavar="A,B", help="Only these dtypes.")]
Variants = Annotated[str | None, typer.Option(metavar="A,B", help="Only these variants.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="cuda never falls back.")]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="With no progress for this long, a cell hangs.")]
Miniature = Annotated[bool, typer.Option("--miniature", help="Run a small seeded model of the same architecture.")]
Frozen = Annotated[bool, typer.Option("--frozen", help="Never record a missing golden.")]
Strict = Annotated[bool, typer.Option("--strict", help="Exit 3 if a cell was skipped.")]
Goldens = Annotated[Path | None, typer.Option(metavar="DIR", help="Where goldens lie.")]
ReportDir = Annotated[Path, typer.Option(metavar="DIR", help="Where the report goes.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show a line for each probe.")]

Revision = Annotated[str | None, typer.Option(metavar="REV", help="The hub model's branch, tag or commit.")]
Prompts = Annotated[Path | None, typer.Option(metavar="FILE", help="A .txt, .jsonl, .csv or .tsv file.")]
Audio = Annotated[list[Path] | None, typer.Option(metavar="FILE", help="For Whisper: WAV, FLAC or MP3. Repeatable.")]
SourceLanguage = Annotated[str | None, typer.Option(metavar="CODE", help="As the model's tokenizer spells it.")]
TargetLanguage = Annotated[str | None, typer.Option(metavar="CODE", help="As the model's tokenizer spells it.")]
LongCap = Annotated[int | None, typer.Option(metavar="TOKENS", help="The longest probe. Default: 1024.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")]

Wheels = Annotated[Path | None, typer.Option(metavar="DIR", help="Install from this folder, and from no index.")]
Against = Annotated[Path | None, typer.Option(metavar="OLD", help="Lead with what changed since this report.")]

TIMEOUT = 600.0
REPORT_DIR = DEFAULT_REPORT_DIR


def settings_of(context: typer.Context) -> "Settings":
    """Takes whichever of the shared options the command has."""
    from harness.runner.settings import Settings, comma_list

    given = {name: value for name, value in context.params.items() if name in Settings.__dataclass_fields__}
    lists = {name: comma_list(given.get(name)) for name in ("dtypes", "variants")}
    paths = {name: Path(given[name]) for name in ("goldens", "report_dir") if given.get(name)}
    given |= lists | paths
    return Settings(**given)


def check_of(context: typer.Context) -> "Check":
    from harness.api import Check

    given = {name: value for name, value in context.params.items() if name in Check.__dataclass_fields__}
    given |= {name: Path(given[name]) for name in ("converted", "prompts") if given[name]}
    given["audio"] = [Path(name) for name in given["audio"] or ()]
    return Check(**given)
