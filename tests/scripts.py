"""Runs a test's own script in a worker, which has imported torch already."""

import sys

from harness.core.step import step


@step
def run_script(context, program, arguments):
    sys.argv[1:] = arguments
    exec(program, {"__name__": "__main__"})
