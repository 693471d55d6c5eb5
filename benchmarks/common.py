"""Runs many made-up cases on one pool of ranks."""

import asyncio
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.case.case import Case
from harness.case.options import Settings
from harness.cluster.pool import Pool
from harness.engines.llama_cpp import binding, builds
from harness.report.model import CellResult
from harness.runner.cells import CaseRun
from harness.runner.prepare import Prepared, prepare
from harness.runner.run import all_of
from harness.runner.selection import cells_of
from harness.sources.environments import Libraries, base_environment

DOCS = Path(__file__).parents[1] / "docs"


@dataclass
class Ran:
    prepared: Prepared
    cells: list[CellResult]
    run: CaseRun


async def run_case(case: Case, pool: Pool, settings: Settings) -> Ran:
    prepared = await prepare(case, cells_of(case, settings, settings.ranks or 1), pool, settings)
    run = CaseRun(prepared, settings, Libraries())
    return Ran(prepared, await all_of(run.start(prepared.plan, lambda *_: None, {}).values()), run)


async def a_few_at_a_time(jobs: list[Any], width: int = 4) -> list[Any]:
    """Keeps the ranks busy, and still finishes jobs in about the order given."""
    gate = asyncio.Semaphore(width)

    async def guarded(job: Any) -> Any:
        async with gate:
            return await job

    return await all_of(map(guarded, jobs))


def hardware() -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    versions = ", ".join(f"{name} {version}" for name, version in base_environment().versions.items())
    vnni = "with" if "_vnni" in cpu else "without"
    return f"{re.search(r'model name.*: (.*)', cpu)[1]}, {os.cpu_count()} cores, {vnni} VNNI; {versions}."


def table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def publish(page: str, section: str, text: str) -> None:
    """Replaces what stands between a page's `<!-- section -->` and `<!-- /section -->`."""
    path = DOCS / page
    pattern = re.compile(rf"(<!-- {section} -->\n).*?(<!-- /{section} -->)", re.S)
    content, count = pattern.subn(lambda match: f"{match[1]}{text}\n{match[2]}", path.read_text())
    assert count == 1, f"{path} has no section {section}"
    path.write_text(content)


def bind_llama_cpp() -> None:
    """Lets this process call llama.cpp, as a worker does."""
    build = builds.find_build(None, os.environ.get(builds.VARIABLE))
    os.environ |= {binding.BINDING: str(builds.compile_binding(build)), binding.BACKENDS: str(build.backends)}
