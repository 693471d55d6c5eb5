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
    revision: o.Revision = None,
    prompts: o.Prompts = None,
    audio: o.Audio = None,
    source_language: o.SourceLanguage = None,
    target_language: o.TargetLanguage = None,
    long_cap: o.LongCap = None,
    trust_remote_code: o.TrustRemoteCode = False,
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

    raise typer.Exit(running.check(o.check_of(context), o.settings_of(context), context.obj, verbose=verbose))


@app.command()
def explain(
    context: typer.Context,
    reference: Annotated[str, typer.Argument(metavar="CASE|REFERENCE")],
    converted: Annotated[Path | None, typer.Argument(help="A CTranslate2 folder.")] = None,
    revision: o.Revision = None,
    prompts: o.Prompts = None,
    audio: o.Audio = None,
    source_language: o.SourceLanguage = None,
    target_language: o.TargetLanguage = None,
    long_cap: o.LongCap = None,
    trust_remote_code: o.TrustRemoteCode = False,
    ranks: o.Ranks = None,
    dtypes: o.Dtypes = None,
    variants: o.Variants = None,
    device: o.Device = "auto",
    timeout: o.Timeout = o.TIMEOUT,
    miniature: o.Miniature = False,
    frozen: o.Frozen = False,
    goldens: o.Goldens = None,
    report_dir: o.ReportDir = o.REPORT_DIR,
) -> None:
    """Find why a cell fails, and write a script that shows it."""
    from harness.cli import explaining

    raise typer.Exit(explaining.run(o.check_of(context), o.settings_of(context), context.obj))


@app.command()
def init(model: Annotated[str, typer.Argument(help="A hub id or a Hugging Face folder.")]) -> None:
    """Write a first case for a model into ./cases."""
    from harness.cli import starting

    starting.init(model)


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


@app.command()
def matrix(
    context: typer.Context,
    cases: o.Cases = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="PACKAGE=V1,V2", help="Versions: exact, latest, last:N, or a wheel's path."),
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="Take the jobs from a matrix file.")
    ] = None,
    job: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this job of the file.")] = None,
    list_jobs: Annotated[bool, typer.Option("--list-jobs", help="Print the file's jobs as JSON, for CI.")] = False,
    wheels: o.Wheels = None,
    against: o.Against = None,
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
) -> None:
    """Run cases over library versions."""
    from harness.cli import versioned

    settings = o.settings_of(context)
    jobs = versioned.jobs_of(cases or [], vary or [], file, job or [], settings)
    if list_jobs:
        return versioned.list_jobs(jobs)
    chosen = bool(job) or not file
    raise typer.Exit(versioned.run_matrix(jobs, settings, context.obj, wheels=wheels, against=against, chosen=chosen))


@app.command()
def bisect(
    context: typer.Context,
    case: Annotated[str, typer.Argument(metavar="CASE")],
    package: Annotated[str, typer.Option("--package", metavar="PACKAGE")],
    first: Annotated[str, typer.Option("--from", metavar="V1")],
    last: Annotated[str, typer.Option("--to", metavar="V2")],
    vary: Annotated[list[str] | None, typer.Option(metavar="PACKAGE=V", help="Hold another package at V.")] = None,
    probe: Annotated[str | None, typer.Option(metavar="NAME", help="Follow one probe's verdict.")] = None,
    wheels: o.Wheels = None,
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
) -> None:
    """Find the first release at which the verdict changes."""
    from harness.cli import versioned

    settings = o.settings_of(context)
    raise typer.Exit(versioned.bisect(case, package, (first, last), vary or [], probe, wheels, settings, context.obj))


@app.command()
def report(
    reports: Annotated[
        list[Path] | None, typer.Argument(metavar="[REPORT]...", help="Default: reports/latest.")
    ] = None,
    against: o.Against = None,
    report_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: in place, or reports/merged.")
    ] = None,
    verbose: o.Verbose = False,
) -> None:
    """Draw a report again, merge several, or say what changed since an older one."""
    from harness.cli import reporting

    raise typer.Exit(reporting.report(reports or [o.REPORT_DIR], against, report_dir, verbose=verbose))


@app.command()
def cache(
    prune: Annotated[bool, typer.Option("--prune", help="Delete what has not been used lately.")] = False,
    older_than: Annotated[float, typer.Option(metavar="DAYS", help="0 deletes everything.")] = 30,
    goldens: Annotated[bool, typer.Option("--goldens", help="Prune the cache's goldens too.")] = False,
) -> None:
    """Show what is kept, and prune it."""
    from harness.cli import caching

    caching.show(prune=prune, older_than=older_than, goldens=goldens)
