"""ONNX Runtime with one export loaded."""

import contextlib
import platform
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnxruntime

from harness.backends.capabilities import (
    InnerValues,
    NoDecodingLoop,
    OwnHead,
    StoredScales,
    UnoptimizedGraph,
    WatchedOverflow,
)
from harness.engines import stepping
from harness.engines.onnxruntime.artifact import STATES, Export
from harness.engines.onnxruntime.graphs import STATIC_INT8, can_saturate
from harness.engines.onnxruntime.inner_values import InnerWatch
from harness.engines.onnxruntime.overflow import OverflowWatch
from harness.engines.onnxruntime.ranges import RangeWatch
from harness.engines.onnxruntime.rewriting import MATMUL, sites_of
from harness.engines.onnxruntime.session import CUDA, Changes
from harness.engines.onnxruntime.tasks import TASKS
from harness.golden.sketch import Floats
from harness.protocol import Encoding, Generation, Load, Loaded, Request, Search, Unsupported
from harness.support.dtypes import QUANTIZED, dtype_name


class OnnxRuntime:
    capabilities = (NoDecodingLoop, OwnHead, UnoptimizedGraph, WatchedOverflow, StoredScales, InnerValues)
    leaves_normalizing = False

    def __init__(self, load: Load) -> None:
        self._load, self._export = load, Export(Path(load.path))
        if load.dtype not in (dtypes := self._export.precisions(load.device)):
            raise Unsupported(
                f"ONNX Runtime computes this export in {dtype_name(dtypes[-1])}, and not {dtype_name(load.dtype)}"
            )
        self._task = TASKS[load.task](self._export.layout, load, load.options.get("optimization", "all"))
        self.gives_states = not set(STATES).isdisjoint(self._task.main.outputs)
        self.inputs = list((self._task.encoder or self._task.main).inputs)

    @staticmethod
    def lacks_cuda() -> str:
        found = CUDA in onnxruntime.get_available_providers()
        return "" if found else "this ONNX Runtime has no CUDA provider: install onnxruntime-gpu in its place"

    def describe(self) -> Loaded:
        first, notes = self._task.encoder or self._task.main, []
        if "attention_mask" not in first.inputs and "input_ids" in first.inputs:
            notes.append(f"{first.name} takes no attention_mask, so it cannot tell padding from text.")
        if not self._export.runs_exactly:
            notes.append("This export's constants are rounded too, so its graph cannot be held to float32's limit.")
        if self._load.task != "encoder":
            notes.append(stepping.NOTE)
        if saturates := self._saturates():
            notes.append(
                "This CPU has no VNNI, so these weights' products saturate, which the limit allows for. "
                "Quantizing with reduce_range=True avoids that."
            )
        return replace(
            self._export.contents(),
            computed=self._load.dtype,
            modes=self._task.modes,
            concurrent=True,
            saturates=saturates,
            notes=notes,
        )

    def logits(self, requests: Sequence[Request], mode: str) -> Iterable[Floats]:
        return stepping.forced(self._task.prefill, requests) if mode == "prefill" else self._task.forward(requests)

    def generate(self, prompts: Sequence[Sequence[int]], search: Search) -> Sequence[Generation]:
        return stepping.greedy(self._task.prefill, prompts, search, self._load.end_ids)

    def encode(self, requests: Sequence[Request]) -> Iterable[Encoding]:
        return self._task.encode(requests)

    def head(self, requests: Sequence[Request]) -> Iterable[Floats]:
        return self._task.head(requests)

    @contextlib.contextmanager
    def unoptimized(self, changes: Changes | None = None) -> Iterator[None]:
        optimized, layout = self._task, replace(self._export.layout, with_past=None)
        self._task = TASKS[self._load.task](layout, self._load, "none", changes)
        try:
            yield
        finally:
            self._task = optimized

    @contextlib.contextmanager
    def watching_values(self, width: int) -> Iterator[list[Floats]]:
        with self.unoptimized(Changes(inner=(watch := InnerWatch(width)))):
            yield watch.values

    def watching_overflow(self) -> contextlib.AbstractContextManager[list[str]]:
        return self._watching(OverflowWatch)

    def watching_ranges(self) -> contextlib.AbstractContextManager[list[str]]:
        return self._watching(RangeWatch)

    def rounded_operators(self) -> list[str]:
        """Those whose activations have a stored scale, with the matrix multiplications first."""
        operators = {
            site.operator for graph in self._export.graphs if graph.scheme == STATIC_INT8 for site in sites_of(graph)
        }
        return [MATMUL, *sorted(operators - {MATMUL})] if operators else []

    def rounding_only(self, operators: Collection[str]) -> contextlib.AbstractContextManager[None]:
        return self.unoptimized(Changes(rounded=operators))

    @contextlib.contextmanager
    def _watching(self, watch: type[OverflowWatch | RangeWatch]) -> Iterator[list[str]]:
        found: list[str] = []
        with self.unoptimized(Changes(watch=watch)):
            yield found
            found += [
                x for each in (self._task.encoder, self._task.main) if each and each.watch for x in each.watch.found
            ]

    def _saturates(self) -> bool:
        on_x86 = self._load.device == "cpu" and platform.machine() == "x86_64"
        if self._load.dtype != QUANTIZED or not on_x86 or "_vnni" in Path("/proc/cpuinfo").read_text():
            return False
        return any(map(can_saturate, self._export.graphs))
