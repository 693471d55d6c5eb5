"""Loads a model as one rank of a cell, runs the probes, and writes the trace."""

import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import weights
from harness.errors import HarnessError
from harness.files import read_json, write_json
from harness.jobs import Loading, Measured, RunProbes
from harness.messages import Context
from harness.protocol import Load, Unsupported
from harness.trace import store
from harness.trace.golden import Golden, load_golden
from harness.trace.summary import trace_of
from harness.trace.trace import ProbeRun, save_trace
from harness.worker import backends, cuda, memory
from harness.worker.client import Misshapen, client_for
from harness.worker.job import describe_error, is_out_of_memory
from harness.worker.jobs import runs
from harness.worker.probes import PROBES

_IN_STEP_SECONDS = 2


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
    device = request.device
    gpu = cuda.CudaDevice() if device == "cuda" else None
    context.progress("loading")
    started = time.perf_counter()
    with memory.anonymous_growth() as loading:
        model = backend_class(request)
    loaded = model.describe()
    backends.check(model, loaded, request)
    load_seconds = time.perf_counter() - started

    client = client_for(model, reference, lambda: context.progress(""))
    probes = PROBES[request.task](client, loaded, reference, context.ranks)
    results, resident = {}, 0
    in_order = list(probes.in_order(production=bool(request.decode)))
    for name, probe in in_order:
        context.progress(name)
        results[name] = _attempt(probe, name, context)
        context.share_done(len(results) / len(in_order))
        resident = resident or memory.proportional()
    _check_decode(results, reference.facts.max_new_tokens)
    probe_seconds = time.perf_counter() - started - load_seconds - client.sketching
    context.progress("auditing")
    non_finite = _non_finite(Path(request.path)) if job.loading.own_files and context.rank == 0 else {}
    save_trace(trace_of(loaded, results, non_finite, reference), context.folder / "trace.safetensors")
    store.save(context.folder / "pooled.safetensors", version=1, description=None, arrays=client.pooled)
    measured = Measured(
        device=device,
        lacks_cuda=backends.lacks_cuda(backend_class) if device != context.device else "",
        gpu=gpu.name if gpu else None,
        device_bytes=gpu.used() if gpu else None,
        load_peak_bytes=loading.bytes,
        resident_bytes=resident,
        load_seconds=load_seconds,
        probe_seconds=probe_seconds,
    )
    finish(model)
    return measured


def _attempt(probe: Callable[[], ProbeRun], name: str, context: Context) -> ProbeRun:
    try:
        return probe()
    except Unsupported as error:
        return ProbeRun(skipped=str(error))
    except Misshapen as error:
        return ProbeRun(misshapen=str(error))
    except Exception as error:
        if isinstance(error, HarnessError) or is_out_of_memory(error) or not _all_raised(error, name, context):
            raise
        traceback.print_exc()
        return ProbeRun(raised=describe_error(error))


def _check_decode(runs: dict[str, ProbeRun], limit: int) -> None:
    """Options that the engine refuses are a fault of the case, not of the model."""
    raised = runs.get("production", ProbeRun()).raised
    if raised.startswith("TypeError") or (raised.startswith("ValueError") and not runs["greedy"].raised):
        raise HarnessError(f"The engine refuses the `decode` table, with max_new_tokens = {limit}. {raised[:160]}")


def _all_raised(error: Exception, probe: str, context: Context) -> bool:
    """Ranks that raised alike are still in step and can go on. One that left a collective alone cannot."""
    marks = [context.folder.parent / str(rank) / f"raised-{probe}" for rank in range(context.ranks)]
    write_json(marks[context.rank], describe_error(error))
    deadline = time.monotonic() + _IN_STEP_SECONDS
    while not all(mark.exists() for mark in marks):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return len({read_json(mark) for mark in marks}) == 1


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
