"""The commands and their arguments."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option, Typer

from harness.case.options import CheckOptions, Settings
from harness.cli.arguments import Against, Cases, Verbose, Wheels, takes
from harness.report.superseding import DEFAULT_REPORT_DIR
from harness.support.messages import LIMIT_OPTIONS

app = Typer(
    help="Is this converted or sharded model still the same model?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
@takes(Settings)
def run(context: Context, cases: Cases = None, verbose: Verbose = False, **given: Any) -> None:
    """Run cases, and hold each cell to its golden."""
    from harness.cli.run import run

    raise Exit(run(cases or [], Settings.read(given), context.obj, verbose=verbose))


@app.command()
@takes(Settings)
@takes(CheckOptions)
def check(
    context: Context,
    reference: Annotated[str, Argument(help="A hub id or a Hugging Face folder.")],
    converted: Annotated[str | None, Argument(help="A file, a folder or a server's URL. Default: convert.")] = None,
    verbose: Verbose = False,
    **given: Any,
) -> None:
    """Check one file, folder or server, with no case file."""
    from harness.cli.run import check

    asked = CheckOptions.read(given, reference=reference).of(converted)
    raise Exit(check(asked, Settings.read(given), context.obj, verbose=verbose))


@app.command()
@takes(Settings)
@takes(CheckOptions, without=["static"])
def compare(
    context: Context,
    reference: Annotated[str, Argument(metavar="REFERENCE|CASE", help="A hub id, a folder, or a case.")],
    converted: Annotated[list[str] | None, Argument(help="Files, folders or URLs. Default: convert.")] = None,
    verbose: Verbose = False,
    **given: Any,
) -> None:
    """Show what each precision or artifact costs in quality, and gains in speed and size."""
    from harness.cli.compare import compare

    asked = CheckOptions.read(given, reference=reference)
    raise Exit(compare(asked, converted or [], Settings.read(given), context.obj, verbose=verbose))


@app.command()
@takes(Settings, without=["strict"])
@takes(CheckOptions, without=["static"])
def explain(
    context: Context,
    reference: Annotated[str, Argument(metavar="CASE|REFERENCE")],
    converted: Annotated[str | None, Argument(help="A file, a folder or a server's URL.")] = None,
    **given: Any,
) -> None:
    """Find why a cell fails, and write a script that shows it."""
    from harness.cli.explain import run_explain

    asked = CheckOptions.read(given, reference=reference).of(converted)
    raise Exit(run_explain(asked, Settings.read(given), context.obj))


@app.command()
@takes(Settings, without=["variants", "miniature", "frozen"])
@takes(CheckOptions, without=["static", "weights", "served_model", "allow_reload", "heavy"])
def fix(
    context: Context,
    reference: Annotated[str, Argument(help="A hub id or a Hugging Face folder.")],
    converted: Annotated[str, Argument(help="A file or a folder. It is left as it is.")],
    output: Annotated[Path, Option("--output", metavar="PATH", help="The copy. Nothing may be there yet.")],
    **given: Any,
) -> None:
    """Write a copy with the settings, tokenizer, template and side files corrected, and check it."""
    from harness.cli.fix import fix

    asked = CheckOptions.read(given, reference=reference).of(converted)
    raise Exit(fix(asked, output, Settings.read(given), context.obj))


@app.command()
@takes(CheckOptions, only=["revision", "tokenizer", "weights", "served_model", "trust_remote_code"])
def init(
    model: Annotated[str, Argument(help="A hub id or a Hugging Face folder.")],
    converted: Annotated[str | None, Argument(help="A file, a folder or a server's URL. Default: convert.")] = None,
    **given: Any,
) -> None:
    """Write a first case into ./cases: for a model, or for its file or server."""
    from harness.cli.init import init

    init(CheckOptions.read(given, reference=model).of(converted))


@app.command()
@takes(Settings, only=["device", "timeout", "miniature", "parallel", "max_memory", "goldens"])
def record(context: Context, cases: Annotated[list[str], Argument(metavar="CASE...")], **given: Any) -> None:
    """Write goldens anew, with a record of each file that passes, and say what moved."""
    from harness.cli.record import record

    record(cases, Settings.read(given), context.obj)


@app.command()
@takes(Settings, only=["ranks", "parallel", "dtypes", "variants", "device", "miniature", "max_memory"])
@takes(CheckOptions, without=["static", "text", *LIMIT_OPTIONS])
def plan(
    context: Context,
    reference: Annotated[str, Argument(metavar="CASE|REFERENCE")],
    converted: Annotated[str | None, Argument(help="A file, a folder or a server's URL.")] = None,
    **given: Any,
) -> None:
    """Say what would run, what cannot and why, and its memory, disk and time. Downloads no weights."""
    from harness.cli.plan import plan

    plan(CheckOptions.read(given, reference=reference).of(converted), Settings.read(given), context.obj)


@app.command()
@takes(Settings, only=["dtypes", "variants", "device", "timeout", "miniature", "frozen", "max_memory", "goldens"])
def conform(context: Context, case: Annotated[str, Argument(metavar="CASE")], **given: Any) -> None:
    """Check that a case's backends keep to harness.protocol."""
    from harness.cli.conform import conform

    raise Exit(conform(case, Settings.read(given), context.obj))


@app.command()
def doctor(context: Context) -> None:
    """Check the MPI, the GPUs and the libraries, and say how to fix each."""
    from harness.cli import doctor

    raise Exit(doctor.examine(context.obj))


@app.command()
@takes(Settings)
def matrix(
    context: Context,
    cases: Cases = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="PACKAGE=V1,V2", help="Versions: exact, latest, last:N, or a wheel's path."),
    ] = None,
    file: Annotated[Path | None, Option("--file", metavar="FILE", help="Take the jobs from a matrix file.")] = None,
    job: Annotated[list[str] | None, Option(metavar="NAME", help="Only this job of the file.")] = None,
    list_jobs: Annotated[bool, Option("--list-jobs", help="Print the file's jobs as JSON, for CI.")] = False,
    wheels: Wheels = None,
    against: Against = None,
    **given: Any,
) -> None:
    """Run cases over library versions."""
    from harness.cli import matrix

    settings = Settings.read(given)
    jobs = matrix.jobs_of(cases or [], vary or [], file, job or [], settings)
    if list_jobs:
        return matrix.list_jobs(jobs)
    chosen = bool(job) or not file
    raise Exit(matrix.run_matrix(jobs, settings, context.obj, wheels=wheels, against=against, chosen=chosen))


@app.command()
@takes(Settings)
def bisect(
    context: Context,
    case: Annotated[str, Argument(metavar="CASE")],
    package: Annotated[str, Option("--package", metavar="PACKAGE")],
    first: Annotated[str, Option("--from", metavar="V1")],
    last: Annotated[str, Option("--to", metavar="V2")],
    vary: Annotated[list[str] | None, Option(metavar="PACKAGE=V", help="Hold another package at V.")] = None,
    probe: Annotated[str | None, Option(metavar="NAME", help="Follow one probe's verdict.")] = None,
    wheels: Wheels = None,
    **given: Any,
) -> None:
    """Find the first release at which the verdict changes."""
    from harness.cli.bisect import bisect

    settings = Settings.read(given)
    raise Exit(bisect(case, package, (first, last), vary or [], probe, wheels, settings, context.obj))


@app.command()
def report(
    reports: Annotated[list[Path] | None, Argument(metavar="[REPORT]...", help="Default: reports/latest.")] = None,
    against: Against = None,
    report_dir: Annotated[Path | None, Option(metavar="DIR", help="Default: in place, or reports/merged.")] = None,
    verbose: Verbose = False,
) -> None:
    """Draw a report again, merge several, or say what changed since an older one."""
    from harness.cli.report import report

    raise Exit(report(reports or [DEFAULT_REPORT_DIR], against, report_dir, verbose=verbose))


@app.command()
def cache(
    prune: Annotated[bool, Option("--prune", help="Delete what has not been used lately.")] = False,
    older_than: Annotated[float, Option(metavar="DAYS", help="0 deletes everything.")] = 30,
    goldens: Annotated[bool, Option("--goldens", help="Prune the cache's goldens too.")] = False,
) -> None:
    """Show what is kept, and prune it."""
    from harness.cli.cache import show

    show(prune=prune, older_than=older_than, goldens=goldens)
