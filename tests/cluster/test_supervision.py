import json
import signal
import subprocess
import sys

import psutil
import pytest

from harness.cluster import host
from harness.cluster.diagnosis import diagnose
from harness.cluster.task import Ending, Task
from harness.core.step import Job
from harness.runner.selection import cells_of
from harness.support import linux
from tests.helpers import alive, eventually, verdicts, write_case
from tests.models import T5

TIMEOUT = 6
WIDE_T5 = T5 | {"d_model": 1024, "d_ff": 4096, "d_kv": 128}  # 150 MB
SHORT = {"prompts": "Once upon a time", "max_new_tokens": 2, "long_cap": 128}


def accident(name, **more):
    return {"backend": f"tests.planted.processes:{name}", "tensor_parallel": True, **more}


@pytest.fixture
def two_ranks_only(monkeypatch):
    """As for a model that does not fit one rank."""
    monkeypatch.setattr(
        "harness.runner.run.cells_of",
        lambda *call: [x for x in cells_of(*call) if x.ranks == 2 or x.variant == "other"],
    )


@pytest.mark.parametrize(
    ("name", "verdict", "reason", "details"),
    [
        ("Killed", "crash", "rank 1 got SIGKILL in the random probe", None),
        ("Segfaults", "crash", "rank 1 got SIGSEGV", "in string_at"),
        ("Raises", "crash", "rank 1 raised in the random probe: RuntimeError: too many blocks", "last words"),
        ("ExitsQuietly", "crash", "rank 1 exited with status 0", None),
        ("Stopped", "hang", "rank 1 was stopped by a signal", "all_reduce"),
        ("Spins", "hang", "rank 0 was idle in the random probe; rank 1 was busy", "in happen"),
        ("CannotAllocate", "oom", "rank 1 raised", "Memory: "),
    ],
)
@pytest.mark.slow
def test_an_accident_becomes_a_verdict(run, two_ranks_only, settings, tmp_path, name, verdict, reason, details):
    other = {"backend": "ctranslate2"}
    run(T5, {"other": other})  # recording and converting are not what the short timeout is for
    report = run(
        T5, {"x": accident(name, load={"pids": str(tmp_path / "pids")}), "other": other}, ranks=2, timeout=TIMEOUT
    )
    cell = report.cells[0]
    assert verdicts(report) == {"x-float32-2": verdict, "other-float32-1": "pass"}
    assert reason in cell.reason
    if details:
        assert details in cell.details
    assert cell.link == "conversion or sharding, not separated"
    assert json.loads((settings.report_dir / "report.json").read_text())["cells"][0]["verdict"] == verdict
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 4
    assert eventually(lambda: not alive(pids), 5)


def test_a_skipped_collective_never_passes(run, two_ranks_only):
    (cell,) = run(T5, {"x": accident("SkipsACollective")}, ranks=2, timeout=TIMEOUT).cells
    assert cell.verdict in ("crash", "hang", "tp-drift")


def test_a_kill_is_oom_only_on_evidence(tmp_path, monkeypatch):
    task = Task(job=Job("", "", (), {}), label="", timeout=1)
    for evidence, kind in ((True, "oom"), (False, "crash")):
        assert diagnose(task, [Ending(code=-9, kernel_killed=evidence)], hung=False).kind == kind
    monkeypatch.setattr(linux, "cgroups", lambda _: [tmp_path])
    (tmp_path / "memory.events").write_text("low 0\noom 5\noom_kill 3\n")
    assert linux.oom_kills() == 3


@pytest.mark.parametrize(("limit", "used"), [("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")])
def test_a_cgroups_limits_count(tmp_path, monkeypatch, limit, used):
    monkeypatch.setattr(host, "cgroups", lambda _: [tmp_path / "inner", tmp_path])
    (tmp_path / limit).write_text("5000000\n")
    (tmp_path / "memory.stat").write_text(f"cache 7\n{used} 1000000\n")
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    assert (host.this_rank().memory, len(host.this_rank().cpus)) == (4_000_000, 1)


@pytest.mark.slow
def test_memory_as_a_regression(run):
    sharded = {"backend": "transformers", "tensor_parallel": True, "dtypes": "bfloat16"}
    staging = sharded | {"backend": "tests.planted.shards:CopiesBeforeItShards", "dtypes": "float32"}
    staging["accept"] = far = ["farthest-relative-bucket"]
    report = run(WIDE_T5, {"ours": sharded | {"dtypes": "float32"}, "staging": staging}, inputs=SHORT, ranks=2)
    assert set(verdicts(report).values()) == {"pass"}
    flagged = [any("stages a whole copy" in note for note in cell.notes) for cell in report.cells]
    assert flagged == [False, False, False, True]

    whole, split = (max(used for _, used in cell.by_rank[0].curve) for cell in report.cells[:2])
    capped = {"backend": "tests.planted.shards:KeepsItsShare", "tensor_parallel": True, "accept": far}
    limit = max(whole, split) + report.cells[0].whole_bytes * 3
    report = run(WIDE_T5, {"x": capped | {"limits": {"host_memory": limit}}}, inputs=SHORT, ranks=2)
    assert verdicts(report) == {"x-float32-1": "oom", "x-float32-2": "pass"}
    assert "went over the case's limit" in report.cells[0].reason
    assert report.cells[1].probes[-1].verdict == "skip"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
@pytest.mark.slow
def test_an_ended_parent_leaves_no_worker_and_keeps_its_results(tmp_path, ending):
    pids = tmp_path / "pids"
    variants = {"first": {"backend": "ctranslate2"}, "stuck": accident("Sleeps", load={"pids": str(pids)})}
    write_case(tmp_path, "x", reference={"architecture": T5}, variants=variants)
    line = [sys.executable, "-m", "harness", "run", "--ranks", "2", "--goldens", tmp_path.parent / "shared-goldens"]
    report = tmp_path / "reports/latest/report.json"
    with subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert eventually(lambda: pids.exists() and '"pass"' in report.read_text(), 180)
            family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        finally:
            parent.send_signal(ending)
        output = parent.communicate(timeout=60)[0]
    assert eventually(lambda: not alive(family), 20)
    stored = json.loads(report.read_text())
    assert ([cell["verdict"] for cell in stored["cells"]], stored["exit_status"]) == (["pass", "skip", "skip"], 3)
    if ending == signal.SIGINT:
        assert (parent.returncode, output.splitlines()[-1]) == (3, "1 passed, 0 failed, 2 skipped")
