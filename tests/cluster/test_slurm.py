"""srun, on a real Slurm of one node."""

import getpass
import os
import shutil
import socket
import subprocess

import pytest

from harness.report.model import load_report
from tests.conftest import ASSETS
from tests.helpers import eventually, verdicts

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MpiDefault=none
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
CASE = ("tiny-llama", "--variants", "ct2", "--dtypes", "float32", "--frozen")
MPICH = {"MPI4PY_LIBMPI": str(ASSETS / "mpich/lib/libmpi.so.12")}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """The variables under which srun finds it."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "srun", "sinfo"))) or os.geteuid():
        pytest.skip("Slurm cannot start here: that takes root, and Debian's slurmctld, slurmd and slurm-client")
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    ports = [free_port(), free_port()]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, user=getpass.getuser(), folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 needs systemd, and nothing here uses either
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    env = os.environ | variables
    with (folder / "log").open("w") as log:
        daemons = [subprocess.Popen([x, "-D"], env=env, stdout=log, stderr=log) for x in ("slurmctld", "slurmd")]
    try:

        def state():
            return subprocess.run(["sinfo", "-ho", "%t"], env=env, capture_output=True, text=True).stdout.strip()

        if not eventually(lambda: state() == "idle", 30):
            pytest.skip(f"Slurm cannot start here: {(folder / 'log').read_text()[-300:]}")
        yield variables
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait(30)


def test_a_step_with_pmi_runs_ctranslate2s_own_job_inside_it(slurm, command, tmp_path):
    done = command(*CASE, module="harness.run", before=["srun", "-n", "2", "--mpi=pmi2"], env=slurm | MPICH)
    assert done.returncode == 0, done.stderr
    assert verdicts(load_report(tmp_path / "reports/latest")) == {"ct2-float32-1": "pass", "ct2-float32-2": "pass"}


def test_a_step_without_pmi_gets_the_option_that_it_lacks(slurm, command):
    before = ["srun", "-n", "2", "--mpi=none"]
    done = command(*CASE, module="harness.run", before=before, env=slurm | MPICH)
    assert (done.returncode, "--mpi=pmi2" in done.stderr) == (2, True)
    assert command("--help", before=before, env=slurm | MPICH).returncode == 0
