"""The commands and their arguments."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli import options as o

app = typer.Typer(
    help="Is this converted or sharded model still the same model?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def run(
    context: typer.Context,
    cases: o.Cases = None,
    ranks: o.Ranks = None,
    dtypes: o.Dtypes = None,
    variants: o.Variants = None,
    device: o.Device = "auto",
    timeout: o.Timeout = o.TIMEOUT,
    miniature: o.Miniature = False,
    frozen: o.Frozen = False,
    strict: o.Strict = False,
    goldens: o.Goldens = None,
    report_dir: o.ReportDir = o.REPORT_DIR,
    verbose: o.Verbose = False,
) -> None:
    """Run cases, and hold each cell to its golden."""
    from harness.cli import running

    raise typer.Exit(running.run(cases or [], o.settings_of(context), context.obj, verbose=verbose))


@app.command()
def check(
    context: typer.Context,
    reference: Annotated[str, typer.Argument(help="A hub id or a Hugging Face folder.")],
    converted: Annotated[Path | None, typer.Argument(help="A CTranslate2 folder. Default: convert one.")] = None,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="A .txt, .jsonl or .csv file.")] = None,
    long_cap: Annotated[int | None, typer.Option(metavar="TOKENS", help="The longest probe. Default: 1024.")] = None,
    ranks: o.Ranks = None,
    dtypes: o.Dtypes = None,
    variants: o.Variants = None,
    device: o.Device = "auto",
    timeout: o.Timeout = o.TIMEOUT,
    miniature: o.Miniature = False,
    frozen: o.Frozen = False,
    strict: o.Strict = False,
    goldens: o.Goldens = None,
    report_dir: o.ReportDir = o.REPORT_DIR,
    verbose: o.Verbose = False,
) -> None:
    """Check one conversion, with no case file."""
    from harness.cli import running

    settings = o.settings_of(context)
    raise typer.Exit(running.check(reference, converted, prompts, long_cap, settings, context.obj, verbose=verbose))


@app.command()
def record(
    context: typer.Context,
    cases: Annotated[list[str], typer.Argument(metavar="CASE...")],
    device: o.Device = "auto",
    timeout: o.Timeout = o.TIMEOUT,
    miniature: o.Miniature = False,
    goldens: o.Goldens = None,
) -> None:
    """Write goldens anew, and say what moved."""
    from harness.cli import recording

    recording.record(cases, o.settings_of(context), context.obj)


@app.command()
def plan(
    context: typer.Context,
    case: Annotated[str, typer.Argument(metavar="CASE|MODEL")],
    ranks: o.Ranks = None,
    dtypes: o.Dtypes = None,
    variants: o.Variants = None,
    device: o.Device = "auto",
    miniature: o.Miniature = False,
) -> None:
    """Say what would run, what cannot and why, and the memory needed. Loads no weights."""
    from harness.cli import planning

    planning.plan(case, o.settings_of(context), context.obj)


@app.command()
def doctor(context: typer.Context) -> None:
    """Check the MPI, the GPUs and the libraries, and say how to mend each."""
    from harness.cli import doctor

    raise typer.Exit(doctor.examine(context.obj))
