"""One graph in ONNX Runtime, on the provider that was asked for."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from harness.engines.onnxruntime.graphs import FLOAT32, read_graph, with_data_resolved
from harness.engines.onnxruntime.inner_values import InnerWatch
from harness.engines.onnxruntime.overflow import OverflowWatch
from harness.engines.onnxruntime.ranges import RangeWatch
from harness.engines.onnxruntime.rewriting import without_rounded_activations
from harness.protocol import Load, Unsupported
from harness.support.errors import HarnessError

Arrays = dict[str, NDArray[Any]]

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
PAST, PRESENT = "past_key_values", "present"
_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}
_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


@dataclass(frozen=True)
class Changes:
    """To a graph, for one probe."""

    watch: type[OverflowWatch | RangeWatch] | None = None
    rounded: Collection[str] | None = None  # the only operators whose activations are still rounded
    inner: InnerWatch | None = None
    feed: Callable[[Arrays], Arrays] | None = None  # changes the inputs


class GraphSession:
    def __init__(self, path: Path, load: Load, optimization: str, *, changes: Changes | None = None) -> None:
        graph, options = read_graph(path), onnxruntime.SessionOptions()
        options.intra_op_num_threads = load.options.get("threads", load.threads)
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{_LEVELS[optimization]}")
        options.log_severity_level = 3
        entries = {
            "session.intra_op.allow_spinning": "0",  # several sessions take turns on the same cores
            "session.record_ep_graph_assignment_info": "1",
        }
        model: str | bytes = str(path)
        self._changes = changes = changes or Changes()
        self.watch, kept = changes.watch(graph) if changes.watch else None, changes.rounded
        is_widened, disabled = kept is not None or (load.dtype == "float32" and graph.scheme != FLOAT32), []
        if is_widened:
            entries["session.disable_quant_qdq"] = (
                "1"  # or it would multiply dequantized weights by rounded activations
            )
        if is_widened and not load.options.get("fold_constants", True):
            # In the file's order, each weight is widened just before its product, and let go after it.
            options.execution_order, disabled = onnxruntime.ExecutionOrder.PRIORITY_BASED, ["ConstantFolding"]
        if self.watch or changes.inner or is_widened or any(file.is_symlink() for file in graph.files[1:]):
            changed = without_rounded_activations(graph, kept or ()) if is_widened else copy.deepcopy(graph.model)
            changed = changes.inner.showing(changed) if changes.inner else changed
            model, folder = with_data_resolved(graph, self.watch.model if self.watch else changed)
            entries["session.model_external_initializers_file_folder_path"] = str(folder)
        for key, value in (entries | load.options.get("session", {})).items():
            options.add_session_config_entry(key, str(value))
        provider = load.options.get("provider", CUDA if load.device == "cuda" else CPU)
        if provider not in (available := onnxruntime.get_available_providers()):
            raise Unsupported(f"this ONNX Runtime has no {provider}. It has: {', '.join(available)}")
        # TF32 would give float32 the noise of float16.
        provider_options = ({"use_tf32": 0} if provider == CUDA else {}) | load.options.get("provider_options", {})
        self._session = onnxruntime.InferenceSession(
            model, options, [(provider, provider_options)], enable_fallback=0, disabled_optimizers=disabled
        )
        self._session.disable_fallback()
        self._confirm(provider)
        self.name, self.inputs = path.name, {each.name: each for each in self._session.get_inputs()}
        self.outputs = [each.name for each in self._session.get_outputs()]
        self.pads_on_the_right, self._head_width = graph.pads_on_the_right, graph.head_width
        self.has_past = any(name.startswith(PAST) for name in self.inputs)

    def run(self, given: Mapping[str, NDArray[Any]]) -> Arrays:
        """Takes what it needs of the arrays. A cache that is not given is empty."""
        feed = {}
        for name, declared in self.inputs.items():
            dtype = _TYPES.get(declared.type, declared.type.removeprefix("tensor(").removesuffix(")"))
            shape = declared.shape
            if name in given:
                feed[name] = given[name].astype(dtype, copy=False)
            elif (
                name.startswith(PAST)
                and len(shape) == 4
                and isinstance(shape[1], int)
                and (width := self._width(shape))
            ):
                feed[name] = np.zeros((len(given["input_ids"]), shape[1], 0, width), dtype)
            else:
                raise HarnessError(f"{self.name} takes {name} {shape}, which the harness does not know how to give.")
        feed = self._changes.feed(feed) if self._changes.feed else feed
        outputs = dict(zip(self.outputs, self._session.run(None, feed), strict=True))
        if self._changes.inner:
            self._changes.inner.look_at(outputs)
        if self.watch:
            self.watch.look_at(outputs)
        return outputs

    def _width(self, shape: list[Any]) -> int | None:
        return shape[3] if isinstance(shape[3], int) else self._head_width

    def _confirm(self, provider: str) -> None:
        """ONNX Runtime falls back to the CPU with no more than a warning."""
        used = self._session.get_providers()
        if provider != CPU and hasattr(self._session, "get_provider_graph_assignment_info"):
            used = [part.ep_name for part in self._session.get_provider_graph_assignment_info()]
        if provider not in used:
            raise Unsupported(f"{provider} was asked for, and ONNX Runtime gave the whole graph to {used[0]}")
