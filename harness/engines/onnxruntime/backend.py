"""ONNX Runtime with one export loaded."""

import contextlib
import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnxruntime

from harness.engines import stepping
from harness.engines.onnxruntime import contents
from harness.engines.onnxruntime.graphs import can_saturate
from harness.engines.onnxruntime.layout import layout_of
from harness.engines.onnxruntime.session import CUDA
from harness.engines.onnxruntime.tasks import TASKS
from harness.protocol import Encoding, Generation, Load, Loaded, Request, Search, Unsupported
from harness.trace.sketch import Floats


class OnnxRuntime:
    def __init__(self, load: Load) -> None:
        self._load, self._layout = load, layout_of(Path(load.path))
        production = contents.production_dtype(self._layout)
        if load.dtype != production and not (load.dtype == "float32" and contents.runs_exactly(self._layout)):
            raise Unsupported(f"ONNX Runtime computes this export in {production}, and not {load.dtype}")
        self._task = TASKS[load.task](self._layout, load, load.options.get("optimization", "all"))

    @staticmethod
    def lacks_cuda() -> str:
        found = CUDA in onnxruntime.get_available_providers()
        return "" if found else "this ONNX Runtime has no CUDA provider: install onnxruntime-gpu in its place"

    def describe(self) -> Loaded:
        first, notes = self._task.encoder or self._task.main, []
        if "attention_mask" not in first.inputs:
            notes.append(f"{first.name} takes no attention_mask, so it cannot tell padding from text.")
        if not contents.runs_exactly(self._layout):
            notes.append("This export's constants are rounded too, so its graph cannot be held to float32's limit.")
        if saturates := self._saturates():
            notes.append(
                "This CPU has no VNNI, so these weights' products saturate, which the limit allows for. "
                "Quantizing with reduce_range=True avoids that."
            )
        return replace(
            contents.contents(self._layout),
            computed="int8_float32" if self._load.dtype == "int8" else self._load.dtype,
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

    @contextlib.contextmanager
    def unoptimized(self) -> Iterator[None]:
        optimized, self._task = (
            self._task,
            TASKS[self._load.task](replace(self._layout, with_past=None), self._load, "none"),
        )
        try:
            yield
        finally:
            self._task = optimized

    def _saturates(self) -> bool:
        on_x86 = self._load.device == "cpu" and platform.machine() == "x86_64"
        if self._load.dtype != "int8" or not on_x86 or "_vnni" in Path("/proc/cpuinfo").read_text():
            return False
        return any(map(can_saturate, contents.graphs_of(self._layout)))
