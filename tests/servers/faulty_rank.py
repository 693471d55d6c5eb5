"""Faults for one of SGLang's ranks, planted through its --forward-hooks."""

import os
import signal

import torch


def plant(config):
    def hook(_, inputs, output):
        if config["fault"] == "scale on every rank":
            return 1.02 * output
        if torch.distributed.get_rank() != 1:
            return None
        if config["fault"] == "scale":
            return 1.02 * output
        os.kill(os.getpid(), signal.SIGKILL if config["fault"] == "kill" else signal.SIGSTOP)
        return None

    return hook
