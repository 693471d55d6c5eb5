"""The `harness` command, which also writes the seconds that each kind of step took into steps.json.

python -m benchmarks.step_times check REFERENCE FILE
"""

import atexit
import contextlib
import json
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from harness.cli import main
from harness.cluster.pool import Pool
from harness.cluster.task import Outcome, Task

seconds: dict[str, float] = defaultdict(float)
run = Pool.run


@contextlib.asynccontextmanager
async def timed(pool: Pool, task: Task[Any]) -> AsyncIterator[Outcome[Any]]:
    async with run(pool, task) as outcome:
        seconds[task.doing or f"the engine, in {task.label.rpartition(' · ')[2]}"] += outcome.seconds
        yield outcome


if __name__ == "__main__":
    Pool.run = timed  # type: ignore[method-assign, assignment]
    atexit.register(lambda: Path("steps.json").write_text(json.dumps(seconds)))
    main()
