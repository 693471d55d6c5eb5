"""`python -m harness.run`: the same as `harness run`, and the way in under mpirun."""

import sys

from harness.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
