"""Writes a script that shows the fault by itself, for an upstream bug report."""

import platform
import pprint
import re
import shutil
from pathlib import Path

import jinja2

from harness.core.roundings import AsArtifact, BackendsPrecision, ByRecipe
from harness.explain.explainer import Script
from harness.explain.observations import Shrunk
from harness.explain.subject import Subject, Untested
from harness.support.files import write_atomically


async def write_reproducer(subject: Subject, shrunk: Shrunk, script: Script, parent: Path) -> Path:
    cell, variant, rounding = subject.cell, subject.variant, subject.rounding
    facts, reference = subject.golden.facts, subject.run.recorded.reference
    if isinstance(rounding, BackendsPrecision):
        raise Untested("a script could not round the reference as the backend's own precision does")
    folder = parent / re.sub(r"[^\w.-]", "_", f"{cell.case}-{cell.id}")
    source = await reference.folder()
    if reference.seeded:
        shutil.copytree(source, folder / "model", dirs_exist_ok=True)
    if shrunk.features:
        write_atomically(folder / "features.npy", shrunk.features)
    for file in script.files:
        write_atomically(folder / file.name, file.read_bytes())

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    # Every value enters the script as a literal, and none as text.
    environment.filters["py"] = lambda value: pprint.pformat(value, width=110, compact=True, sort_dicts=False)
    machine = {"python": platform.python_version(), "system": platform.platform()}
    text = environment.from_string(script.template.read_text()).render(
        **script.values,
        task=facts.task,
        cell=cell,
        variant=variant,
        facts=facts,
        shrunk=shrunk,
        target=subject.target,
        backend=subject.loading.backend,
        precision=subject.loading.dtype,
        recipe=rounding.recipe if isinstance(rounding, ByRecipe) else {},
        read_back=rounding.artifact if isinstance(rounding, AsArtifact) else None,
        variables=subject.run.runtime.variables | variant.env,
        reference=reference,
        source=str(source),
        artifact=str(subject.artifact.path),
        files=sorted(path.name for path in source.iterdir() if path.is_file()),
        pooled=subject.golden[shrunk.entries[0]].kind == "pooled",
        beside=str(reference.case.folder),
        seen=cell.versions | machine | {"device": cell.by_rank[0].gpu or _processor()},
    )
    write_atomically(folder / "reproduce.py", text.rstrip() + "\n")
    return folder / "reproduce.py"


def _processor() -> str:
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return named[1] if named else platform.machine()
