"""The `harness` command. Modules here import what they need late, so that --help is quick."""

import errno
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from harness.cluster.job_variables import launched_rank, launched_size
from harness.report.superseding import DEFAULT_REPORT_DIR, supersede
from harness.support.errors import INCOMPLETE, USAGE_ERROR, HarnessError, ListedError
from harness.support.platforms import require_linux
from harness.support.spelling import one_line

if TYPE_CHECKING:
    from harness.cluster.transport import World

_WRITE_A_REPORT = ("run", "check", "compare", "explain", "fix", "matrix", "bisect")


def main(arguments: list[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    world, status, problem, listed = None, USAGE_ERROR, "", list[str]()
    folder = _report_folder(arguments) if launched_rank() == 0 else None
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # nohup has it ignored
            signal.signal(signal.SIGHUP, signal.default_int_handler)
        if folder:
            supersede(folder)
        for word in arguments:
            if any("\udc80" <= letter <= "\udcff" for letter in word):
                raise HarnessError(f"The name {word} is not UTF-8. Rename it.")
        if arguments and "--help" not in arguments:
            world = _join()
        status = _dispatch(arguments, world)
    except KeyboardInterrupt:
        status, problem = INCOMPLETE, "Interrupted."
    except ListedError as error:
        problem, listed = error.message, error.lines
    except HarnessError as error:
        problem = str(error)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            problem = f"The disk is full: no space is left for {error.filename or 'a file'}."
        else:
            traceback.print_exc()  # our own fault must not read as a failed cell
    if problem:
        # In one write: the ranks of a broken job all say it, and their lines would mix.
        os.write(2, "\n  ".join(map(one_line, [f"harness: {problem}", *listed])).encode() + b"\n")
    if folder and status == USAGE_ERROR and (folder / "report.json").is_file():
        from harness.report.files import record_error

        record_error(problem or "the command could not be run. See its output.", folder)
    if world:
        sys.stdout.flush()
        world.finish(status)
    sys.exit(status)


def _report_folder(arguments: list[str]) -> Path | None:
    """Read by hand, since arguments that do not parse must not leave an earlier report standing either."""
    if not arguments or arguments[0] not in _WRITE_A_REPORT or {"--help", "--list-jobs"} & set(arguments):
        return None
    folder = DEFAULT_REPORT_DIR
    for word, following in zip(arguments, [*arguments[1:], ""], strict=True):
        name, equals, value = word.partition("=")
        if name == "--report-dir" and (value := value if equals else following):
            folder = Path(value)
    return folder


def _join() -> "World | None":
    """Before the arguments are read, so that only one rank speaks of them. The others serve, and never return."""
    require_linux()
    if launched_size() < 2:
        return None
    from harness.cluster.transport import World

    if (world := World()).rank:
        sys.exit(world.serve())
    return world


def _dispatch(arguments: list[str], world: "World | None") -> int:
    from harness.cli.commands import app

    try:
        app(arguments, prog_name="harness", obj=world)
    except SystemExit as leaving:
        return INCOMPLETE if leaving.code == 130 else int(leaving.code or 0)
    return 0
