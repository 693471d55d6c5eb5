"""Loads a model as one rank of a cell, runs the probes, and writes the trace."""

import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from harness.probes import PROBES
from harness.probes.client import BackendClient, Misshapen, client_for
from harness.probes.routes import on_routes
from harness.probes.schedule import run_probes
from harness.protocol import Load, Unsupported
from harness.support import cuda
from harness.support.errors import HarnessError
from harness.trace import store
from harness.trace.golden import Golden, load_golden, load_routes
from harness.trace.passages import load_passages
from harness.trace.trace import ProbeRun, save_trace, trace_of
from harness.weights.finite import non_finite_in_safetensors
from harness.wire.jobs import Loading, Measured, RunProbes
from harness.wire.messages import Context
from harness.worker import backends, memory


def prepare(context: Context, loading: Loading) -> tuple[Golden, Any, Load]:
    """The golden, the backend's class, and the argument of its constructor."""
    golden = load_golden(Path(loading.golden))
    backend_class, device = backends.find(loading.backend, PROBES[golden.facts.task].needs), context.device
    if device == "cuda" and (missing := backends.lacks_cuda(backend_class)):
        if not loading.cpu_will_do:
            raise HarnessError(f"--device cuda cannot be served: {missing}. Mend that, or use --device cpu.")
        device = "cpu"
    load = Load(
        path=loading.path,
        dtype=loading.dtype,
        tp_plan=loading.tp_plan,
        options=loading.options,
        decode=loading.decode,
        **golden.facts.for_loading(),
        device=device,
        threads=context.threads,
        rank=context.rank,
        ranks=context.ranks,
        rendezvous=str(context.folder.parent / "rendezvous"),
        shared_gpu=context.shared_gpu,
        timeout=context.timeout,
    )
    return golden, backend_class, load


def run(context: Context, job: RunProbes) -> Measured:
    golden, backend_class, load = prepare(context, job.loading)
    gpu = cuda.CudaDevice() if load.device == "cuda" else None

    context.progress("loading")
    started = time.perf_counter()
    with memory.anonymous_growth() as loading:
        backend = backend_class(load)
    loaded = backend.describe()
    backends.check(backend, loaded, load)
    load_seconds = time.perf_counter() - started

    client = client_for(backend, golden, lambda: context.progress(""))
    asking = PROBES[load.task](client, loaded, golden, context.ranks, saves_time=job.saves_time)
    probes = asking.in_order(production=bool(load.decode))
    if golden.routes:
        own = load_routes(Path(job.loading.routes)) if job.loading.routes else None
        probes = on_routes(probes, client, loaded, own or (None if set(loaded.stored) - {"float32"} else golden.routes))
    probes = (probe for probe in probes if not job.only or probe[0] in job.only)
    resident = cache(memory.proportional)  # after the first probe
    results = run_probes(probes, context, resident)
    _check_decode(results, golden.facts.max_new_tokens)
    probe_seconds = time.perf_counter() - started - load_seconds - client.sketching

    if job.passages:
        _measure_on_text(client, Path(job.passages), loaded.modes[0], context)

    context.progress("auditing")
    non_finite = _non_finite(Path(load.path)) if job.loading.own_files and context.rank == 0 else {}
    save_trace(trace_of(loaded, results, non_finite, golden), context.folder / "trace.safetensors")
    store.save(context.folder / "pooled.safetensors", version=1, description=None, arrays=client.pooled | client.heads)
    measured = Measured(
        device=load.device,
        lacks_cuda=backends.lacks_cuda(backend_class) if load.device != context.device else "",
        gpu=gpu.name if gpu else None,
        device_bytes=gpu.used() if gpu else None,
        load_peak_bytes=loading.bytes,
        resident_bytes=resident(),
        load_seconds=load_seconds,
        probe_seconds=probe_seconds,
        precisions=tuple(backends.precisions(backend_class)),
    )
    finish(backend)
    return measured


def _measure_on_text(client: BackendClient, file: Path, mode: str, context: Context) -> None:
    context.progress("measuring on the text")
    passages, measured, why_not = load_passages(file), [], ""
    try:
        for passage in passages:
            ((_, logits),) = client.answers([passage], mode)
            if logits.ndim == 1:
                raise Unsupported("the engine gives no whole logits")
            measured.append(passage.measure(logits[:, : client.facts.width]))
            context.share_done(len(measured) / len(passages))
    except (Unsupported, Misshapen) as error:
        why_not = str(error)
    store.save(
        context.folder / "text.safetensors", version=1, description=why_not, arrays={"measured": np.array(measured)}
    )


def _check_decode(runs: dict[str, ProbeRun], limit: int) -> None:
    """Options that the engine refuses are a fault of the case, not of the model."""
    raised = runs.get("production", ProbeRun()).raised
    if raised.startswith("TypeError") or (raised.startswith("ValueError") and not runs["greedy"].raised):
        raise HarnessError(f"The engine refuses the `decode` table, with max_new_tokens = {limit}. {raised[:160]}")


def finish(model: object) -> None:
    if close := getattr(model, "close", None):
        close()


def _non_finite(path: Path) -> dict[str, int]:
    """Counts them in a checkpoint. The files of an engine's own format are read by its `Artifact`."""
    counts = non_finite_in_safetensors(path)
    if torch := sys.modules.get("torch"):
        for file in path.glob("pytorch_model*.bin"):
            tensors = torch.load(file, "cpu", weights_only=True)
            counts |= {name: count for name, x in tensors.items() if (count := int((~x.isfinite()).sum()))}
    return counts
