"""Loads a model as one rank of a cell, runs the probes, and writes the trace."""

import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from harness.probes import PROBES
from harness.probes.client import client_for
from harness.probes.schedule import Schedule, side_by_side
from harness.protocol import Load
from harness.support import cuda
from harness.support.errors import HarnessError
from harness.trace import store
from harness.trace.golden import Golden, load_golden
from harness.trace.summary import trace_of
from harness.trace.trace import ProbeRun, save_trace
from harness.weights import checkpoint as weights
from harness.wire.jobs import Loading, Measured, RunProbes
from harness.wire.messages import Context
from harness.worker import backends, memory
from harness.worker.jobs import runs


def prepare(context: Context, loading: Loading) -> tuple[Golden, Any, Load]:
    """The golden, the backend's class, and the argument of its constructor."""
    reference = load_golden(Path(loading.golden))
    backend_class, device = backends.find(loading.backend, PROBES[reference.facts.task].needs), context.device
    if device == "cuda" and (missing := backends.lacks_cuda(backend_class)):
        if not loading.cpu_will_do:
            raise HarnessError(f"--device cuda cannot be served: {missing}. Mend that, or use --device cpu.")
        device = "cpu"
    request = Load(
        path=loading.path,
        dtype=loading.dtype,
        tp_plan=loading.tp_plan,
        options=loading.options,
        decode=loading.decode,
        **reference.facts.for_loading(),
        device=device,
        threads=context.threads,
        rank=context.rank,
        ranks=context.ranks,
        rendezvous=str(context.folder.parent / "rendezvous"),
        shared_gpu=context.shared_gpu,
        timeout=context.timeout,
    )
    return reference, backend_class, request


@runs(RunProbes)
def run(context: Context, job: RunProbes) -> Measured:
    reference, backend_class, request = prepare(context, job.loading)
    device, copies = request.device, job.copies
    request = replace(request, threads=max(1, request.threads // copies))
    gpu = cuda.CudaDevice() if device == "cuda" else None
    context.progress("loading")
    empty, started = memory.proportional(), time.perf_counter()
    with memory.anonymous_growth() as loading:
        models = side_by_side(lambda _: backend_class(request), copies)
    loaded = models[0].describe()
    backends.check(models[0], loaded, request)
    load_seconds = time.perf_counter() - started

    clients = [client_for(model, reference, lambda: context.progress("")) for model in models]
    probes = [PROBES[request.task](client, loaded, reference, context.ranks) for client in clients]
    resident = cache(memory.proportional)  # after the first probe
    results = Schedule(context, [x.in_order(production=bool(request.decode)) for x in probes], resident).run()
    _check_decode(results, reference.facts.max_new_tokens)
    probe_seconds = time.perf_counter() - started - load_seconds - min(client.sketching for client in clients)
    context.progress("auditing")
    non_finite = _non_finite(Path(request.path)) if job.loading.own_files and context.rank == 0 else {}
    save_trace(trace_of(loaded, results, non_finite, reference), context.folder / "trace.safetensors")
    store.save(context.folder / "pooled.safetensors", version=1, description=None, arrays=clients[0].pooled)
    measured = Measured(
        device=device,
        lacks_cuda=backends.lacks_cuda(backend_class) if device != context.device else "",
        gpu=gpu.name if gpu else None,
        device_bytes=gpu.used() if gpu else None,
        load_peak_bytes=loading.bytes // copies,
        resident_bytes=empty + (resident() - empty) // copies,
        load_seconds=load_seconds,
        probe_seconds=probe_seconds,
    )
    for model in models:
        finish(model)
    return measured


def _check_decode(runs: dict[str, ProbeRun], limit: int) -> None:
    """Options that the engine refuses are a fault of the case, not of the model."""
    raised = runs.get("production", ProbeRun()).raised
    if raised.startswith("TypeError") or (raised.startswith("ValueError") and not runs["greedy"].raised):
        raise HarnessError(f"The engine refuses the `decode` table, with max_new_tokens = {limit}. {raised[:160]}")


def finish(model: object) -> None:
    if close := getattr(model, "close", None):
        close()


def _non_finite(path: Path) -> dict[str, int]:
    """In a checkpoint. An engine's own files are read by its light half."""
    counts = weights.non_finite_in_safetensors(path)
    if torch := sys.modules.get("torch"):
        for file in path.glob("pytorch_model*.bin"):
            tensors = torch.load(file, "cpu", weights_only=True)
            counts |= {name: count for name, x in tensors.items() if (count := int((~x.isfinite()).sum()))}
    return counts
