"""One rank of a model that a backend has loaded."""

import contextlib
import json
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from harness.backends import lookup
from harness.backends.capabilities import ForcedRoutes, check_declared, declared_by, refuse_undeclared
from harness.backends.client import BackendClient, Inapplicable, Misshapen, client_for
from harness.core.failures import describe_error, is_out_of_memory
from harness.core.finding import Probe, note
from harness.core.instance import Instance, Observed, RankState, TextGeneration
from harness.core.parallel import Parallel
from harness.core.roundings import BackendName
from harness.core.step import Context
from harness.core.trace import ProbeRun, trace_of
from harness.core.worker import memory
from harness.golden.golden import Golden
from harness.golden.routes import Routing
from harness.golden.sketch import Floats
from harness.protocol import EncoderBackend, Load, Loaded, SpeechBackend, Unsupported
from harness.support import cuda
from harness.support.errors import HarnessError
from harness.weights.finite import non_finite_in_safetensors

T = TypeVar("T")

_TEXT = TextGeneration, ("logits", "generate")
# By task: the capability that its protocol gives, and that protocol's methods beside `describe`.
_PROTOCOLS: dict[str, tuple[type, tuple[str, ...]]] = {
    "decoder": _TEXT,
    "encoder-decoder": _TEXT,
    "encoder": (EncoderBackend, ("encode",)),
    "speech": (SpeechBackend, ("logits", "transcribe", "detect_language")),
}
_IN_STEP_SECONDS = 2


@dataclass(frozen=True)
class BackendDetails:
    precisions: tuple[str, ...]  # the names of those that the backend brings itself
    pooled: dict[str, Floats]  # an encoder's poolings of its states, and its own head's outputs, by entry


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How a cell loads its model."""

    backend: BackendName
    path: str
    mmproj: str = ""
    dtype: str
    parallel: Parallel | None
    tp_plan: dict[str, str] | None
    options: dict[str, Any]
    decode: dict[str, Any]
    own_files: bool  # and not the reference's
    cpu_will_do: bool
    has_own_routes: bool = False  # the golden's routes are those of the artifact's rounded weights
    saves_time: bool = False

    def backend_and_load(self, context: Context, golden: Golden) -> tuple[Any, Load]:
        """The backend's class, and the argument of its constructor."""
        backend_class, device = lookup.find(self.backend, _PROTOCOLS[golden.facts.task][1]), context.device
        if device == "cuda" and (missing := lookup.lacks_cuda(backend_class)):
            if not self.cpu_will_do:
                raise HarnessError(f"--device cuda cannot be served: {missing}. Fix that, or use --device cpu.")
            device = "cpu"
        load = Load(
            path=self.path,
            mmproj=self.mmproj,
            dtype=self.dtype,
            tp_plan=self.tp_plan if self.parallel in (None, Parallel.TENSOR) else None,
            options=self.options,
            decode=self.decode,
            **golden.facts.for_loading(),
            device=device,
            threads=context.threads,
            rank=context.rank,
            ranks=context.ranks,
            parallel=self.parallel if context.ranks > 1 else None,
            rendezvous=str(context.folder.parent / "rendezvous"),
            shared_gpu=context.shared_gpu,
            timeout=context.timeout,
        )
        return backend_class, load

    @contextlib.contextmanager
    def open(self, context: Context, golden: Golden) -> Iterator["BackendInstance"]:
        yield (instance := BackendInstance(context, self, golden))
        lookup.close(instance.backend)  # not after an exception: it may wait for a rank that is gone


class BackendInstance(Instance):
    """It offers a `BackendClient`, its task's protocol, and what the backend declares.

    For a mixture of experts that can be made to take the expected routes, it also offers their `Routing`.
    """

    def __init__(self, context: Context, loading: Loading, golden: Golden) -> None:
        self._loading, self._golden, self.saves_time = loading, golden, loading.saves_time
        self._class, self._load = loading.backend_and_load(context, golden)
        self._gpu = cuda.CudaDevice() if self._load.device == "cuda" else None
        context.progress("loading")
        started = time.perf_counter()
        with memory.anonymous_growth() as self._peak:
            self.backend = self._class(self._load)
        self._client = client_for(self.backend, golden, context.progress)
        self._client.loaded = loaded = self.backend.describe()
        self._client.has_decode_options = bool(loading.decode)
        lookup.check(self.backend, loaded, self._load)
        check_declared(self.backend)
        self._loaded_at, self._resident = time.perf_counter(), 0
        self._load_seconds = self._loaded_at - started

        offered = dict.fromkeys((_PROTOCOLS[golden.facts.task][0], *declared_by(self.backend)), self.backend)
        super().__init__(context, offered := offered | {BackendClient: self._client})
        # Rounded weights are another model, so the reference's own routes say nothing of them.
        has_expected_routes = loading.has_own_routes or set(loaded.stored) <= {"float32"}
        if golden.routes and has_expected_routes and self.find(ForcedRoutes):
            offered[Routing] = Routing(golden.routes)
        self._own_routing = Routing()

    def find(self, capability: type[T]) -> T | None:
        if (found := super().find(capability)) is None:
            refuse_undeclared(self.backend, capability)
        return found

    def run(self, probe: Probe[Any], ask: Callable[[], ProbeRun]) -> ProbeRun:
        try:
            return self._on_routes(probe, ask)
        except Unsupported as error:
            return ProbeRun(skipped=str(error), applies=not isinstance(error, Inapplicable))
        except Misshapen as error:
            return ProbeRun(misshapen=str(error))
        except Exception as error:
            if isinstance(error, HarnessError) or is_out_of_memory(error) or not self._all_raised(error, probe):
                raise
            traceback.print_exc()
            return ProbeRun(raised=describe_error(error))
        finally:
            self._resident = self._resident or memory.proportional()

    def _on_routes(self, probe: Probe[Any], ask: Callable[[], ProbeRun]) -> ProbeRun:
        """In a rounded precision, text is generated on the engine's own routes, as users would get it."""
        if not (expected := self.find(Routing)) or not probe.forces_routes:
            return ask()
        before, is_free = expected.compared.sum(), probe.generates and self._client.loaded.computed != "float32"
        with self._client.routed_by(self._own_routing if is_free else expected):
            run = ask()
        return replace(run, follows_routes=bool(expected.compared.sum() > before) and not expected.lost)

    def _all_raised(self, error: Exception, probe: Probe[Any]) -> bool:
        """Ranks that raised alike are still in step and can go on. One that left a collective alone cannot."""
        errors = self.context.gather(f"raised-{probe.name}", describe_error(error), _IN_STEP_SECONDS)
        return errors is not None and len(set(errors)) == 1

    def observed(self) -> Observed:
        client, context, load = self._client, self.context, self._load
        probe_seconds = time.perf_counter() - self._loaded_at - client.sketching
        context.progress("checking that its weights are finite")
        non_finite = _non_finite(Path(load.path)) if self._loading.own_files and context.rank == 0 else {}
        trace = trace_of(client.loaded, self.runs, non_finite, self._golden)
        # As plain values: the coordinator cannot import the types of a user's backend.
        trace = replace(trace, loaded=Loaded(**json.loads(json.dumps(asdict(trace.loaded)))))
        rank = RankState(
            loaded=trace.loaded,
            gpu=self._gpu.name if self._gpu else None,
            device_bytes=self._gpu.used() if self._gpu else None,
            load_peak_bytes=self._peak.bytes,
            resident_bytes=self._resident,
            load_seconds=self._load_seconds,
            probe_seconds=probe_seconds,
        )
        why = lookup.lacks_cuda(self._class) if load.device != context.device else ""
        notes = [note(f"The backend cannot use this machine's GPU, so it ran on the CPU: {why}.")] if why else []
        details = BackendDetails(tuple(lookup.precisions(self._class)), client.pooled | client.heads)
        return Observed(
            offers=frozenset(self.capabilities),
            traces=[trace],
            ranks=[rank],
            details=[details],
            findings=notes,
            device=load.device,
        )


def _non_finite(path: Path) -> dict[str, int]:
    """Counts a checkpoint's NaN and infinite weights. An engine's own format is read by its `Artifact`."""
    counts = non_finite_in_safetensors(path)
    if torch := sys.modules.get("torch"):
        for file in path.glob("pytorch_model*.bin"):
            tensors = torch.load(file, "cpu", weights_only=True)
            counts |= {name: count for name, x in tensors.items() if (count := int((~x.isfinite()).sum()))}
    return counts
