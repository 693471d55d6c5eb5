"""The `harness` command. Modules here import what they need late, so that --help is quick."""

import os
import signal
import sys
import traceback
from typing import TYPE_CHECKING, NoReturn

from harness.errors import HarnessError

if TYPE_CHECKING:
    from harness.runner.links import World

_WRONG_CALL, _INCOMPLETE = 2, 3


def main(arguments: list[str] | None = None) -> NoReturn:
    from harness.runner.launchers import launched_size

    world, status = None, _WRONG_CALL
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        arguments = sys.argv[1:] if arguments is None else arguments
        # Help needs no MPI, and has to work where MPI does not.
        if launched_size() > 1 and "--help" not in arguments:
            from harness.runner.links import World

            # Before the arguments are read, so that only one rank speaks of them.
            if (world := World()).rank:
                sys.exit(world.serve())
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        status = _dispatch(arguments, world)
    except HarnessError as error:
        from harness.report.text import printable

        # In one write: the ranks of a broken job all say it, and their lines would mix.
        os.write(2, f"harness: {printable(str(error))}\n".encode())
    except Exception:
        traceback.print_exc()  # our own fault must not read as a failed cell
    if world:
        sys.stdout.flush()
        world.finish(status)
    sys.exit(status)


def _dispatch(arguments: list[str], world: "World | None") -> int:
    from harness.cli.commands import app

    try:
        app(arguments, prog_name="harness", obj=world)
    except SystemExit as leaving:
        return _INCOMPLETE if leaving.code == 130 else int(leaving.code or 0)
    return 0
