"""Writes a script that shows the fault by itself, for an upstream bug report."""

import platform
import pprint
import re
import shutil
from pathlib import Path

import jinja2

from harness.engines.ctranslate2 import rehearsal
from harness.explain.shrinking import Shrunk
from harness.explain.subject import Subject, Untested
from harness.files import write_atomically
from harness.folder import read_folder


async def write_reproducer(subject: Subject, shrunk: Shrunk, parent: Path) -> Path:
    cell, variant, facts, reference = (
        subject.cell,
        subject.variant,
        subject.golden.facts,
        subject.run.prepared.reference,
    )
    if {"source_start", "source_end"} & set(subject.trace.loaded.special_ids):
        raise Untested("this folder adds tokens to each source, so a script could not send the ids that fail")
    folder = parent / re.sub(r"[^\w.-]", "_", f"{cell.case}-{cell.variant}-{cell.dtype}-{cell.ranks}")
    source = await reference.folder()
    if reference.seeded:
        shutil.copytree(source, folder / "model", dirs_exist_ok=True)
    if shrunk.features:
        write_atomically(folder / "features.npy", shrunk.features)
    # Anything but the libraries' own ways of running a model needs the backend that ran it.
    plain = len(shrunk.rows) == 1 and shrunk.mode == "forward" and not shrunk.before
    planned = cell.ranks == 1 or variant.tp_plan or (await reference.shape()).model_type not in ("t5", "mt5", "umt5")
    engine = "backend"
    if variant.backend == "ctranslate2" or (variant.backend == "transformers" and plain and planned):
        engine = variant.backend
    mpirun = subject.task("cell", ranks=cell.ranks).own_mpi
    if engine == "ctranslate2" and mpirun:
        write_atomically(folder / rehearsal.SOURCE.name, rehearsal.SOURCE.read_bytes())

    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    # Every value enters the script as a literal, and none as text.
    environment.filters["py"] = lambda value: pprint.pformat(value, width=110, compact=True, sort_dicts=False)
    script = environment.from_string(Path(__file__).with_name("reproducer.py.jinja").read_text()).render(
        cell=cell,
        variant=variant,
        facts=facts,
        shrunk=shrunk,
        engine=engine,
        reference=reference,
        source=str(source),
        files=sorted(path.name for path in source.iterdir() if path.is_file()),
        pooled=subject.golden[shrunk.entries[0]].kind == "pooled",
        given_start=engine == "ctranslate2" and read_folder(subject.path).config.get("decoder_start_token", "") is None,
        mpirun=mpirun and str(mpirun.path),
        flags=rehearsal.FLAGS,
        beside=str(reference.case.folder),
        seen={
            **cell.versions,
            "python": platform.python_version(),
            "system": platform.platform(),
            "device": cell.by_rank[0].gpu or _processor(),
        },
    )
    write_atomically(folder / "reproduce.py", script + "\n")
    return folder / "reproduce.py"


def _processor() -> str:
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    return named[1] if named else platform.machine()
