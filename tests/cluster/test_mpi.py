import json
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from harness.cluster import launchers
from harness.cluster.pool import Pool
from harness.report.model import load_report
from harness.support.errors import HarnessError
from tests.conftest import ASSETS
from tests.helpers import eventually, verdicts, write_case
from tests.models import T5

LIBRARIES = {"mpich": "libmpi.so.12", "openmpi": "libmpi.so.40"}
SHARDED = ("tiny-llama", "--variants", "sharded", "--dtypes", "float32", "--frozen")


def mpirun(name):
    flags = ["--allow-run-as-root", "--oversubscribe"] if name == "openmpi" else []
    return [ASSETS / name / "bin/mpirun", *flags, "-n", "2"]


def library(name):
    return {"MPI4PY_LIBMPI": str(ASSETS / name / "lib" / LIBRARIES[name])}


def cells(folder):
    return [
        (x["ranks"], x["verdict"]) for x in json.loads((folder / "reports/latest/report.json").read_text())["cells"]
    ]


@pytest.mark.parametrize("mpi", LIBRARIES)
@pytest.mark.slow
def test_a_case_runs_on_two_ranks_under_each_mpi(command, tmp_path, mpi):
    done = command(*SHARDED, module="harness.run", before=mpirun(mpi), env=library(mpi))
    assert (done.returncode, done.stdout.count("2 passed, 0 failed, 0 skipped")) == (0, 1)
    assert cells(tmp_path) == [(1, "pass"), (2, "pass")]


@pytest.mark.parametrize("mpi", LIBRARIES)
def test_every_rank_has_the_same_exit_status_and_one_speaks(command, tmp_path, mpi):
    recorder = ["sh", "-c", '"$@"; echo $? >> statuses', "sh"]
    done = command("nothing", module="harness.run", before=[*mpirun(mpi), *recorder], env=library(mpi))
    assert (tmp_path / "statuses").read_text().split() == ["2", "2"]
    assert done.stderr.count("There is no case") == 1


def test_a_launcher_of_another_mpi_is_an_error(command):
    done = command(*SHARDED, module="harness.run", before=mpirun("mpich"), env=library("openmpi"))
    assert done.returncode == 2
    assert "they belong to different MPIs" in done.stderr
    assert "passed" not in done.stdout


def test_a_slurm_step_whose_ranks_do_not_meet_is_an_error(command):
    done = command(*SHARDED, module="harness.run", env={"SLURM_STEP_NUM_TASKS": "2"})
    assert (done.returncode, "started 2 ranks" in done.stderr, "--mpi=pmi2" in done.stderr) == (2, True, True)
    assert command("--help", module="harness.run", env={"SLURM_STEP_NUM_TASKS": "2"}).returncode == 0


def test_no_mpi_is_one_message_and_one_rank_needs_none(monkeypatch):
    monkeypatch.setattr(launchers, "_candidates", lambda *_: iter(()))
    with pytest.raises(HarnessError, match="there is no mpirun. Install"):
        Pool(2)
    with Pool(1) as pool:
        assert len(pool.cluster.resources) == 1
    assert "mpi4py.MPI" not in sys.modules


@pytest.mark.slow
def test_doctor_finds_a_missing_mpi_library(command):
    healthy = command("doctor")
    assert (healthy.returncode, "starts 2 ranks that see each other" in healthy.stdout) == (0, True)
    broken = command("doctor", env={"MPI4PY_LIBMPI": "/nowhere/libmpi.so"})
    assert (broken.returncode, "mpi4py finds no MPI library. Install" in broken.stdout) == (2, True)


@pytest.mark.slow
def test_a_backend_that_calls_mpi_init_gets_a_world_of_its_own(run):
    own = {"backend": "tests.planted.own_mpi:OwnMpi", "tensor_parallel": True, "own_mpi": True}
    report = run(T5, {"x": own, "dying": own | {"load": {"dies": 1}}}, ranks=2)
    assert list(verdicts(report).values()) == ["pass", "pass", "pass", "crash"]
    assert all("MPI world of 2" in rank.log for rank in report.cells[1].by_rank)
    assert "rank 1 exited with status 7" in report.cells[3].reason


@pytest.mark.slow
def test_workers_are_not_held_to_the_core_that_open_mpi_bound_their_rank_to(command, tmp_path):
    variants = {"x": {"backend": "tests.planted.own_mpi:SaysWhereItRuns", "tensor_parallel": True, "own_mpi": True}}
    write_case(tmp_path, "x", reference={"architecture": T5}, variants=variants)
    before = [*mpirun("openmpi"), "--bind-to", "core:overload-allowed"]
    env = library("openmpi") | {"OMPI_MCA_coll_base_verbose": "0", "SLURM_JOBID": "7", "PRTE_MCA_ras": "^slurm"}
    goldens = ("--goldens", tmp_path.parent / "shared-goldens")
    assert command(*goldens, module="harness.run", before=before, env=env | {"PRTE_MCA_plm": "ssh"}).returncode == 0
    ranks = [rank for x in load_report(tmp_path / "reports/latest").cells for rank in x.by_rank]
    assert all(f"cores {len(os.sched_getaffinity(0))}," in rank.log for rank in ranks)
    # The user's own setting reaches the nested job, and Slurm's do not.
    assert all("setting 0, Slurm job None" in rank.log for rank in ranks[1:])


@pytest.fixture
def two_hosts():
    """Two network namespaces joined by a veth pair, with no way out."""
    names = [f"harness{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here: that takes root and iproute2")
    try:
        steps = [f"netns add {names[1]}", f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}"]
        for number, name in enumerate(names, 1):
            steps += [
                f"-n {name} {x}"
                for x in (f"addr add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up")
            ]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        # MPI finds no network while the link has no carrier.
        show = [["ip", "-n", name, "link", "show", "wire"] for name in names]
        assert eventually(lambda: all(b"state UP" in subprocess.check_output(line) for line in show))
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.mark.slow
def test_a_case_runs_across_two_hosts(command, tmp_path, two_hosts):
    remote = tmp_path / "remote"
    remote.write_text(
        textwrap.dedent(f"""\
            #!/bin/sh
            while [ "${{1#-}}" != "$1" ]; do shift; done
            case $1 in *.1) host={two_hosts[0]};; *) host={two_hosts[1]};; esac
            shift
            exec ip netns exec $host unshare --uts sh -c "hostname $host; $*"
        """)
    )
    remote.chmod(0o755)
    launch = ["-launcher", "ssh", "-launcher-exec", remote, "-iface", "wire", "-hosts", "10.77.0.1,10.77.0.2"]
    before = ["ip", "netns", "exec", two_hosts[0], *mpirun("mpich"), *launch]
    env = library("mpich") | {"GLOO_SOCKET_IFNAME": "wire", "UCX_TLS": "tcp", "FI_PROVIDER": "tcp"}
    assert f"{two_hosts[1]}: " in command("doctor", before=before, env=env).stdout
    assert command(*SHARDED, module="harness.run", before=before, env=env).returncode == 0
    assert cells(tmp_path) == [(1, "pass"), (2, "pass")]
