"""A worker's first code. It is run by path, so that any environment's Python can run it.

boot.py serve [MODULE ...]   import the modules once, then fork a worker for each request
boot.py rank TASK            one rank of an Open MPI job of the task's own
"""

import importlib.util
import sys
from pathlib import Path

if __name__ == "__main__":
    # Putting the package's parent on sys.path would mix two environments' site-packages.
    package = Path(__file__).resolve().parents[2]
    sys.path[:] = [entry for entry in sys.path if entry != str(package / "core" / "worker")]
    spec = importlib.util.spec_from_file_location("harness", package / "__init__.py")
    assert spec and spec.loader
    sys.modules["harness"] = importlib.util.module_from_spec(spec)

    from harness.core.worker import server

    if sys.argv[1] == "serve":
        server.serve(sys.argv[2:])
    else:
        server.run_mpi_rank(Path(sys.argv[2]))
