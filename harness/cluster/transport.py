"""How the coordinator reaches the ranks' supervisors.

One rank needs no MPI. Under mpirun, rank 0 is the coordinator. Otherwise the coordinator starts
mpirun itself, and keeps the terminal, while rank 0 relays for it.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import Any, Protocol

from harness.cluster import host, launchers
from harness.cluster.commands import Command, Event
from harness.cluster.job_variables import launched_size
from harness.cluster.supervisor import Supervisor
from harness.support.errors import HarnessError
from harness.support.linux import die_with_parent

# A blocking MPI call spins a core that a worker needs; polling at this rate costs 1% of one.
POLL_SECONDS = 0.01
_LAUNCH_SECONDS = 120
_OTHER_MPI = (
    "they belong to different MPIs. Use that library's own launcher, or set MPI4PY_LIBMPI to the launcher's library."
)
_NO_PMI = "the Slurm step has no PMI for it. Give srun --mpi=pmi2 for MPICH, or --mpi=pmix for Open MPI."


@dataclass(frozen=True)
class _Exit:
    status: int


class Transport(Protocol):
    resources: list[host.RankResources]

    def send(self, rank: int, command: Command) -> None: ...
    def receive(self) -> list[Event]: ...
    def close(self) -> None: ...


class LocalTransport:
    def __init__(self) -> None:
        self.resources = [host.this_rank()]
        self._supervisor = Supervisor()

    def send(self, rank: int, command: Command) -> None:
        self._supervisor.handle(command)

    def receive(self) -> list[Event]:
        return self._supervisor.poll()

    def close(self) -> None:
        self._supervisor.close()


class World:
    """This process's place in the MPI job that it was started in. On rank 0 it is a `Transport`."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise HarnessError(f"mpi4py finds no MPI library. {launchers.INSTALL_MPI}") from error
        self._comm: Any = MPI.COMM_WORLD
        self.rank: int = self._comm.rank
        if self._comm.size != launched_size():
            library = " ".join(MPI.Get_library_version().replace("Version:", "").split()[:3]).strip(",")
            raise HarnessError(
                f"The launcher started {launched_size()} ranks, but the MPI library ({library}) sees "
                f"{self._comm.size}: {_NO_PMI if launchers.launched_by_srun() else _OTHER_MPI}"
            )
        # Ranks only supervise, so a worker may use the cores of all the ranks on its host.
        cpus = self._comm.allgather((socket.gethostname(), launchers.usable_cpus()))
        os.sched_setaffinity(0, {cpu for name, own in cpus if name == socket.gethostname() for cpu in own})
        self._supervisor = Supervisor()
        self._sent: list[Any] = []
        self.resources: list[host.RankResources] = self._comm.allgather(host.this_rank())

    def send(self, rank: int, command: Command) -> None:
        if rank == self.rank:
            self._supervisor.handle(command)
        else:
            self._post(rank, command)

    def receive(self) -> list[Event]:
        return self._supervisor.poll() + [message for message in self._arrived() if isinstance(message, Event)]

    def close(self) -> None:
        """The job outlives a pool, until `finish`."""

    def serve(self) -> int:
        """The life of every rank but 0. Returns the exit status that rank 0 gives."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 ends the job, with its results kept
        try:
            while True:
                for message in self._arrived():
                    if isinstance(message, _Exit):
                        self._post(0, message)  # to say that this rank is leaving
                        self._drain()
                        return message.status
                    if isinstance(message, Command):
                        self._supervisor.handle(message)
                for event in self._supervisor.poll():
                    self._post(0, event)
                time.sleep(POLL_SECONDS)
        except Exception:
            # The others would wait for this rank for ever.
            sys.excepthook(*sys.exc_info())
            self._supervisor.close()
            self._comm.Abort(2)
            raise
        finally:
            self._supervisor.close()

    def finish(self, status: int) -> None:
        """Gives every rank the same exit status: launchers combine different ones."""
        self._supervisor.close()
        waiting = self._comm.size - 1
        for rank in range(1, self._comm.size):
            self._post(rank, _Exit(status))
        deadline = time.monotonic() + 5
        while waiting and time.monotonic() < deadline:
            waiting -= sum(isinstance(message, _Exit) for message in self._arrived())
            time.sleep(POLL_SECONDS)

    def _post(self, rank: int, message: Command | Event | _Exit) -> None:
        self._sent.append(self._comm.isend(message, rank))

    def _arrived(self) -> list[Command | Event | _Exit]:
        self._sent = [request for request in self._sent if not request.Test()]
        return [found.recv() for found in iter(self._comm.improbe, None)]

    def _drain(self) -> None:
        while self._sent:
            self._arrived()


class LaunchedTransport:
    def __init__(self, ranks: int) -> None:
        command = launchers.find_mpirun().command(ranks)
        with tempfile.TemporaryDirectory(prefix="harness-") as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{folder}/relay")
            listener.listen()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._mpirun = subprocess.Popen(
                [*command, sys.executable, "-P", "-m", "harness.cluster.transport", address],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                process_group=0,
                preexec_fn=die_with_parent,
            )
            deadline = time.monotonic() + _LAUNCH_SECONDS
            while not wait([listener], POLL_SECONDS):
                if self._mpirun.poll() is not None or time.monotonic() > deadline:
                    raise self._lost("did not start")
            self._connection: Connection[Any, Any] = Connection(listener.accept()[0].detach())
        self.resources: list[host.RankResources] = self._connection.recv()

    def send(self, rank: int, command: Command) -> None:
        with contextlib.suppress(OSError):  # the next `receive` says why
            self._connection.send((rank, command))

    def receive(self) -> list[Event]:
        messages = []
        try:
            while self._connection.poll():
                messages.append(self._connection.recv())
        except (EOFError, OSError):
            raise self._lost("ended early") from None
        return messages

    def close(self) -> None:
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._mpirun.wait(10)
        launchers.end(self._mpirun)
        self._log.close()

    def _lost(self, how: str) -> HarnessError:
        launchers.end(self._mpirun)
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        ours = [line.partition("harness: ")[2] for line in lines if "harness: " in line]
        return HarnessError(
            ours[0] if ours else " ".join([f"The MPI job {how}. It said:", *" ".join(lines[-12:]).split()])
        )


def _relay(address: str) -> None:
    world = World()
    if world.rank:
        world.serve()
        return
    try:
        if not Path(address).exists():
            raise HarnessError("mpirun put rank 0 on another host. Run: mpirun -n N python -m harness.run")
        with contextlib.suppress(EOFError, OSError), Client(address) as connection:
            connection.send(world.resources)
            while True:
                while connection.poll(POLL_SECONDS):
                    world.send(*connection.recv())
                for event in world.receive():
                    connection.send(event)
    finally:
        world.finish(0)


if __name__ == "__main__":
    try:
        _relay(sys.argv[1])
    except HarnessError as error:
        os.write(2, f"harness: {error}\n".encode())
        sys.exit(2)
