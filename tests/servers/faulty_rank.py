"""Faults for one of a server's ranks: planted through SGLang's --forward-hooks, or by a worker class of vLLM's."""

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


def __getattr__(name):
    if name != "Worker":
        raise AttributeError(name)
    from vllm.v1.worker.cpu_worker import CPUWorker

    class Worker(CPUWorker):
        def compile_or_warm_up_model(self):
            times = super().compile_or_warm_up_model()
            for path, module in self.get_model().named_modules():
                if path.endswith(".1.mlp.act_fn"):
                    module.register_forward_hook(plant({"fault": os.environ["FAULT"]}))
            return times

    return Worker
