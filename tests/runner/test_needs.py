"""The planner's memory figure against what flan-t5-base really takes, on flan-t5-xxl's own path."""

import contextlib
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from harness.case.case import load_case
from harness.core.parallel import Layout
from harness.engines.ctranslate2.engine import cpu_is_intel
from harness.runner.run import Run
from harness.sources.reference import Reference
from harness.support import cache
from tests.conftest import ROOT

TO_BASE = {"-xxl": "-base", "= 4096": "= 768", "= 10240": "= 2048", "heads = 64": "heads = 12", "= 24": "= 12"}


def workers_memory(process):
    """Proportional, so that what a fork server shares with its worker counts once."""
    with contextlib.suppress(psutil.Error):
        workers = [child for child in process.children(recursive=True) if "serve" in child.cmdline()]
        return sum(worker.memory_full_info().pss for worker in workers)
    return 0


@pytest.mark.slow
def test_the_planned_memory_is_within_a_quarter_of_the_real(pool, settings, monkeypatch):
    text = (ROOT / "cases/flan-t5-xxl.toml").read_text()
    text += '[inputs]\nprompts = "Hello"\nmax_new_tokens = 2\nlong_cap = 128\n'
    for large, base in TO_BASE.items():
        text = text.replace(large, base)
    project = cache.root() / "needs"  # a golden in the cache is recorded with float32's noise alone
    (project / "cases").mkdir(parents=True)
    (project / "cases/base.toml").write_text(text)
    case = load_case(project / "cases/base.toml")
    first = replace(settings, variants=("ct2",), dtypes=("float32",))
    (cell,) = Run(pool, first).run_cases([case]).cells  # records and converts
    assert (cell.verdict, cell.miniature) == ("pass", False)

    shape = pool.wait(Reference(case, pool, settings, miniature=False).shape())
    # MKL doubles the peak, and is the default on Intel alone: try this machine's choice, and the other.
    other = "0" if cpu_is_intel() else "1"
    for variant, ranks, mkl in (("ct2", 1, ""), ("ct2", 1, other), ("sharded", 2, "")):
        monkeypatch.setenv("CT2_USE_MKL", mkl)
        line = ["-m", "harness", "run", "--variants", variant, "--dtypes", "float32", "--ranks", str(ranks)]
        peak = 0
        with psutil.Popen([sys.executable, *line], cwd=project, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, workers_memory(process))
                time.sleep(0.03)  # the peak lasts only for the end of loading
        assert process.returncode == 0
        own = case.variants[variant]
        planned = ranks * own.engine.needs(shape, own, "float32", Layout(ranks), "cpu").host
        assert planned == pytest.approx(peak, rel=0.25), (variant, mkl)
