"""Keeps every module's output for one request, on one rank of a cell."""

from functools import partial
from typing import Any

import torch

from harness.probes.client import client_for
from harness.protocol import Unsupported
from harness.trace import store
from harness.wire.jobs import WatchModules
from harness.wire.messages import Context
from harness.worker.jobs import cell


def run(context: Context, job: WatchModules) -> None:
    golden, backend_class, load = cell.prepare(context, job.loading)
    backend, outputs = backend_class(load), {}
    if not isinstance(model := getattr(backend, "model", None), torch.nn.Module):
        raise Unsupported("the backend has no torch `model` whose modules could be watched")

    def keep(name: str, _module: Any, _inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if torch.is_tensor(output) and output.is_floating_point() and name not in outputs:
            whole = output.full_tensor() if hasattr(output, "full_tensor") else output
            outputs[name] = whole.float().cpu().clone().numpy()

    for name, module in model.named_modules():
        module.register_forward_hook(partial(keep, name))
    client_for(backend, golden).sketches([golden[job.entry]], "forward")
    store.save(context.folder / "modules.safetensors", version=1, description=list(outputs), arrays=outputs)
    cell.finish(backend)
