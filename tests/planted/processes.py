"""Real sharded workers, of which the last rank meets with an accident in its second request."""

import ctypes
import os
import resource
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from harness.engines.transformers.backend import Transformers


class Accident(Transformers):
    def __init__(self, load):
        # For the test to see that nothing is left: this worker, and a child of its own.
        if pids := load.options.get("pids"):
            with Path(pids).open("a") as file:
                print(os.getpid(), subprocess.Popen(["sleep", "300"]).pid, file=file)
        super().__init__(replace(load, options={}))
        self.calls, self.unlucky = 0, load.rank == load.ranks - 1

    def logits(self, requests, mode):
        self.calls += 1
        if self.unlucky and self.calls == 2:
            self.happen()
        return self.task.logits(requests, mode)


class TakesTwoGiB(Transformers):
    def __init__(self, load):
        self.held = [time.sleep(0.05) or torch.ones(1 << 24) for _ in range(32)]
        super().__init__(load)


class Killed(Accident):
    def happen(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Segfaults(Accident):
    def happen(self, depth=90):
        if depth:  # as deep as a real model's stack
            return self.happen(depth - 1)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        return ctypes.string_at(0)


class Raises(Accident):
    def happen(self):
        print("last words")
        raise RuntimeError("too many blocks in cooperative launch")


class ExitsQuietly(Accident):
    def happen(self):
        os._exit(0)


class Stopped(Accident):
    def happen(self):
        os.kill(os.getpid(), signal.SIGSTOP)


class Spins(Accident):
    def happen(self):
        while True:
            pass


class Sleeps(Accident):
    def happen(self):
        time.sleep(300)


class SkipsACollective(Accident):
    def happen(self):
        real = torch.distributed.all_reduce
        torch.distributed.all_reduce = lambda _: setattr(torch.distributed, "all_reduce", real)


class CannotAllocate(Accident):
    def happen(self):
        room = psutil.Process().memory_info().vms + (1 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        torch.ones(1 << 30)
