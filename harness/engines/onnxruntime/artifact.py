"""An ONNX export as an artifact: one to three graphs, and the files beside them."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.artifact import Artifact, TokenizerSource
from harness.core.finding import OUTPUT, Finding, checked, not_examined, out_of_scope
from harness.core.harmless import DESCRIBES, HarmlessKeys
from harness.core.roundings import AsArtifact
from harness.engines.onnxruntime import genai
from harness.engines.onnxruntime.graphs import (
    BLOCKS,
    DYNAMIC_INT8,
    FLOAT16,
    FLOAT32,
    STATIC_INT8,
    Graph,
    attributes,
    initializers,
    nodes,
    read_graph,
    subgraphs,
    tables,
)
from harness.engines.onnxruntime.layout import layout_of
from harness.engines.onnxruntime.quantized import INT8_PRODUCTS, StaticAttention, rounds_attention
from harness.engines.onnxruntime.weights import OnnxWeights
from harness.golden.declared import IMAGE_PROCESSORS, Declared
from harness.golden.golden import Facts
from harness.golden.head import BY_TOKEN
from harness.inventory.side_files import KNOWN, side_files
from harness.protocol import Loaded
from harness.support.dtypes import QUANTIZED
from harness.support.errors import HarnessError
from harness.support.files import read_json, read_table
from harness.weights.types import Kernels

STATES = ("last_hidden_state", "token_embeddings")
HARMLESS = HarmlessKeys("a graph's metadata", {DESCRIBES: ("onnx.infer", "onnx.quant.pre_process")})
HARMLESS_FILES = HarmlessKeys("files of an export", {"it records how the model was made": ("quantize_config.json",)})
_WITHOUT_BRANCHES = "Export it without merging its decoders."
_MODELS = (".onnx", ".safetensors")  # the ends of their files' names
HEADS = ("sentence_embedding", "logits")  # of an encoder
ANSWER = ("start_logits", "end_logits")
PIXELS = "pixel_values"
_FEWEST_TOKENS = 128  # fewer scores for each position are labels


class Export(Artifact):
    kernels_vary_with = ("saturates",)
    has_own_rounding = True

    def __init__(self, path: Path) -> None:
        self.path, self.layout = path, layout_of(path)
        self._task, self._schemes = self._find_task(), {graph.scheme for graph in self.graphs}
        self.is_held_to_activations = BLOCKS in self._schemes
        self._vocabulary = self._read_vocabulary()

    @property
    def graphs(self) -> list[Graph]:
        """The graphs. They are not kept, as one may hold all of its weights."""
        return [read_graph(path) for path in self.layout.graphs]

    @property
    def runs_exactly(self) -> bool:
        """A float16 graph has its constants rounded too, such as a norm's epsilon, so widening it would not do."""
        return all(graph.can_be_simulated and not graph.has_float16 for graph in self.graphs)

    def files(self) -> list[Path]:
        return [
            *(file for graph in self.graphs for file in graph.files),
            *filter(None, map(self.layout.beside, (*KNOWN, *IMAGE_PROCESSORS, genai.CONFIG))),
        ]

    def examined_files(self) -> list[Path]:
        files = self._with_neighbours()
        others = {x for file in files if file.suffix in _MODELS for x in _files_of(file)}
        return sorted(files - others | {*self.files()})

    def _with_neighbours(self) -> set[Path]:
        """A file may lie among anything, where a folder is named as a whole."""
        folders = {self.path, self.layout.main.parent} if self.path.is_dir() else set()
        inside = [x for folder in folders for x in folder.iterdir() if x.name != "onnx"]
        return {*self.files(), *filter(None, [self.layout.beside("1_Pooling")]), *inside}

    def model_config(self) -> Path | None:
        return self.layout.beside("config.json")

    def may_hold(self, tower: str) -> bool:
        return False

    def items(self, reference: Declared, originals: Path | None) -> Iterator[Finding]:
        for graph in self.graphs:
            yield checked(f"the graph of {graph.path.name}", OUTPUT)
            yield from (self._output(graph, name) for name in graph.outputs)
            yield from (_table(name, values) for name, values in tables(graph))
            yield from genai.table_items(graph)
            for key in (entry.key for entry in graph.model.metadata_props):
                name = f"{graph.path.name}: {key}"
                yield HARMLESS.item(name, key) if key in HARMLESS else not_examined(name)
            if graph.scheme == STATIC_INT8:
                name, has_branches = (
                    f"the activation scales of {graph.path.name}",
                    len(list(subgraphs(graph.model.graph))) > 1,
                )
                yield (
                    not_examined(name, "those inside an If cannot be seen", advice=_WITHOUT_BRANCHES)
                    if has_branches
                    else checked(name, "activations")
                )
            if graph.scheme == FLOAT16:
                name, has_branches = f"the range of {graph.path.name}", len(list(subgraphs(graph.model.graph))) > 1
                yield (
                    not_examined(name, "overflow inside an If cannot be seen", advice=_WITHOUT_BRANCHES)
                    if has_branches
                    else checked(name, "overflow")
                )
        own = {file for graph in self.graphs for file in graph.files}
        if config := self.layout.beside(genai.CONFIG):
            own.add(config)
            yield from genai.config_items(config, read_graph(self.layout.main), reference)
        beside = self._with_neighbours()
        for record in {file for file in beside if file.name in HARMLESS_FILES}:
            own.add(record)
            yield HARMLESS_FILES.item(f"file {record.name}", record.name)
        for other in sorted({file for file in beside if file.suffix in _MODELS} - own):
            own.update(_files_of(other))
            yield out_of_scope(f"file {other.name}", "it is another model, which a check of its own covers")
        yield from side_files(sorted(beside - own), reference, originals)

    def _output(self, graph: Graph, output: str) -> Finding:
        name = f"the output {output}"
        if output.startswith("present"):
            return checked("the outputs of the cache", "prefill")
        if self._task == "encoder" and output in head_outputs(graph.outputs):
            return checked(name, "head")
        if output == "pooler_output":
            return checked(name, "pooled")
        is_run = output in STATES if self._task == "encoder" else output == "logits"
        is_encoded = graph.path == self.layout.encoder and output == graph.outputs[0]
        return checked(name, "batched") if is_run or is_encoded else not_examined(name)

    def type_name(self) -> str:
        return " and ".join(f"int{bits}" for bits in sorted(self._of_blocks("bits")))

    def precisions(self, device: str) -> list[str]:
        in_int8 = self._schemes - {FLOAT32, FLOAT16, BLOCKS} or INT8_PRODUCTS in self._of_blocks("accuracy_level")
        production = QUANTIZED if in_int8 else FLOAT16 if self._has_float16 else FLOAT32
        return list(dict.fromkeys([FLOAT32, production])) if self.runs_exactly else [production]

    def contents(self) -> Loaded:
        declared = read_table(file) if (file := self.layout.beside("generation_config.json")) else {}
        if config := self.layout.beside(genai.CONFIG):
            declared = read_table(config).get("model", {})
        ends = declared.get("eos_token_id")
        special = {"end": ends[0] if isinstance(ends, list) and ends else ends}
        if self.layout.encoder:
            special["start"] = declared.get("decoder_start_token_id")
        size = sum(file.stat().st_size for graph in self.graphs for file in graph.files)
        stored = {"int8" if scheme in (DYNAMIC_INT8, STATIC_INT8) else scheme for scheme in self._schemes}
        return Loaded(
            computed="",
            stored=sorted(stored - {BLOCKS} | {f"int{bits}" for bits in self._of_blocks("bits")}),
            rank_bytes=size,
            whole_bytes=size,
            vocabulary=self._vocabulary,
            special_ids={role: token for role, token in special.items() if isinstance(token, int)},
        )

    def tokenizers(self) -> list[TokenizerSource]:
        return [TokenizerSource("harness.engines.onnxruntime.tokenizer:ExportedTokenizer", self.path)]

    def weights(self) -> OnnxWeights:
        return OnnxWeights(self.layout)

    def kernels(self, run: AsArtifact) -> Kernels:
        return StaticAttention() if any(map(rounds_attention, self.graphs)) else Kernels(in_float16=self._has_float16)

    @property
    def _has_float16(self) -> bool:
        return any(graph.has_float16 for graph in self.graphs)

    def _of_blocks(self, attribute: str) -> set[int]:
        products = (attributes(x) for graph in self.graphs for x in nodes(graph.model) if x.op_type == "MatMulNBits")
        return {given[attribute] for given in products if attribute in given}

    def other_model(self, facts: Facts) -> str:
        if (self._task, facts.task) == ("decoder", "encoder") and facts.head not in BY_TOKEN:
            raise HarnessError(
                f"{self.path} gives logits for each token, and the reference has no such head that is checked. "
                "Export its last_hidden_state."
            )
        if (PIXELS in read_graph(self.layout.main).inputs) != bool(facts.image_shape):
            return "one of the two takes images, and the other text"
        if (self._task, facts.task) == ("decoder", "encoder"):
            self._task = "encoder"  # without a config, many labels look like a vocabulary
        if self._task != facts.task:
            return f"it is of the kind {self._task}, and the reference is {facts.task}"
        matrices = [x for x in initializers(read_graph(self.layout.main).model).values() if len(x.dims) == 2]
        if (
            self.runs_exactly
            and not facts.image_shape
            and not any(facts.embedding_width in matrix.dims for matrix in matrices)
        ):
            return f"none of its matrices has the reference's width, {facts.embedding_width}"
        return ""

    def _find_task(self) -> str:
        first, path, main = self.layout.graphs[0], self.layout.main, read_graph(self.layout.main)
        if list(main.inputs) != [PIXELS] and any("input_ids" not in graph.inputs for graph in self.graphs):
            raise HarnessError(
                f"{first} takes neither input_ids nor pixel_values alone. ONNX Runtime is checked on text models "
                "and on image encoders."
            )
        if "encoder_hidden_states" in main.inputs and not self.layout.encoder:
            raise HarnessError(f"{path} is the decoder of an encoder-decoder, and its encoder_model is not beside it.")
        axes = {each.name: each.type.tensor_type.shape.dim for each in main.model.graph.output}
        has_labels = "logits" in axes and (len(axes["logits"]) == 2 or self._labels_each_token(axes["logits"]))
        if "logits" in axes and not has_labels and not (set(STATES) & set(axes) and "token_type_ids" in main.inputs):
            return "encoder-decoder" if self.layout.encoder else "decoder"
        if not (set(STATES) & set(main.outputs) or head_outputs(main.outputs)):
            raise HarnessError(f"{path} gives {', '.join(main.outputs)}, and neither logits nor last_hidden_state.")
        return "encoder"

    def _labels_each_token(self, axes: Any) -> bool:
        if config := self.model_config():
            return any(
                name.endswith("ForTokenClassification") for name in read_table(config).get("architectures") or ()
            )
        return bool(axes and 0 < axes[-1].dim_value < _FEWEST_TOKENS)

    def _read_vocabulary(self) -> list[str]:
        if not (file := self.layout.beside("tokenizer.json")):
            return []
        tokenizer = read_json(file)
        try:
            known = tokenizer["model"]["vocab"]
            ids = known if isinstance(known, dict) else {piece: index for index, (piece, _) in enumerate(known)}
            ids |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
        except (LookupError, TypeError) as error:
            raise HarnessError(f"{file} is not a tokenizer. Copy it again, or remove it.") from error
        return sorted(ids, key=ids.__getitem__)


def head_outputs(outputs: Collection[str]) -> tuple[str, ...]:
    """Those that make up the output of an encoder's head."""
    return ANSWER if set(ANSWER) <= set(outputs) else tuple(name for name in HEADS if name in outputs)[:1]


def _files_of(model: Path) -> list[Path]:
    with contextlib.suppress(HarnessError):
        return read_graph(model).files if model.suffix == ".onnx" else [model]
    return [model]


def _table(name: str, values: NDArray[Any]) -> Finding:
    """Tracing stores the positions, default token types and the causal mask. Inputs reach only their start."""
    rows = values.squeeze()
    is_mask = rows.ndim == 2 and np.array_equal(rows, np.tri(*rows.shape))
    if is_mask or np.array_equal(rows, np.arange(rows.size)) or not rows.any():
        return checked(f"the constant {name}", OUTPUT)
    return not_examined(f"the constant {name}", "it pairs with none of the reference's tensors")
