"""An ONNX export as an artifact: one to three graphs, and the files beside them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.artifact import Artifact, TokenizerSource
from harness.engines.onnxruntime.graphs import DYNAMIC_INT8, FLOAT16, FLOAT32, Graph, initializers, read_graph
from harness.engines.onnxruntime.layout import layout_of
from harness.engines.onnxruntime.weights import OnnxWeights
from harness.protocol import Loaded
from harness.support.errors import HarnessError
from harness.support.files import read_json
from harness.trace.golden import Facts
from harness.weights.types import Kernels

STATES = ("last_hidden_state", "token_embeddings")
_BESIDE = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")


class Export(Artifact):
    has_own_rounding = True

    def __init__(self, path: Path) -> None:
        self.path, self.layout = path, layout_of(path)
        self._task, self._schemes = self._find_task(), {graph.scheme for graph in self.graphs}
        self._vocabulary = self._read_vocabulary()

    @property
    def graphs(self) -> list[Graph]:
        """The graphs. They are not kept, as one may hold all of its weights."""
        return [read_graph(path) for path in self.layout.graphs]

    @property
    def runs_exactly(self) -> bool:
        """A float16 graph has its constants rounded too, such as a norm's epsilon, so widening it would not do."""
        return self._schemes <= {FLOAT32, DYNAMIC_INT8}

    def files(self) -> list[Path]:
        beside = filter(None, map(self.layout.beside, _BESIDE))
        return [*(file for graph in self.graphs for file in graph.files), *beside]

    def dtypes(self, device: str) -> list[str]:
        production = "int8" if self._schemes - {FLOAT32, FLOAT16} else FLOAT16 if FLOAT16 in self._schemes else FLOAT32
        return list(dict.fromkeys([FLOAT32, production])) if self.runs_exactly else [production]

    def contents(self) -> Loaded:
        declared = read_json(file) if (file := self.layout.beside("generation_config.json")) else {}
        ends = declared.get("eos_token_id")
        special = {"end": ends[0] if isinstance(ends, list) and ends else ends}
        if self.layout.encoder:
            special["start"] = declared.get("decoder_start_token_id")
        size = sum(file.stat().st_size for graph in self.graphs for file in graph.files)
        return Loaded(
            computed="",
            stored=sorted("int8" if scheme == DYNAMIC_INT8 else scheme for scheme in self._schemes),
            rank_bytes=size,
            whole_bytes=size,
            vocabulary=self._vocabulary,
            special_ids={role: token for role, token in special.items() if isinstance(token, int)},
        )

    def tokenizers(self) -> list[TokenizerSource]:
        return [TokenizerSource("harness.engines.onnxruntime.tokenizer:ExportedTokenizer", self.path)]

    def weights(self) -> OnnxWeights:
        return OnnxWeights(self.layout)

    def kernels(self, options: Mapping[str, Any]) -> Kernels:
        return Kernels(in_float16=FLOAT16 in self._schemes)

    def other_model(self, facts: Facts) -> str:
        if (self._task, facts.task) == ("decoder", "encoder"):
            raise HarnessError(
                f"{self.path} gives a head's logits, and an encoder is checked by its last_hidden_state."
            )
        if self._task != facts.task:
            return f"it is of the kind {self._task}, and the reference is {facts.task}"
        matrices = [x for x in initializers(read_graph(self.layout.main).model).values() if len(x.dims) == 2]
        if self.runs_exactly and not any(facts.embedding_width in matrix.dims for matrix in matrices):
            return f"none of its matrices has the reference's width, {facts.embedding_width}"
        return ""

    def _find_task(self) -> str:
        first, path, main = self.layout.graphs[0], self.layout.main, read_graph(self.layout.main)
        if any("input_ids" not in graph.inputs for graph in self.graphs):
            raise HarnessError(f"{first} takes no input_ids, and ONNX Runtime is checked only on text models.")
        if "encoder_hidden_states" in main.inputs and not self.layout.encoder:
            raise HarnessError(f"{path} is the decoder of an encoder-decoder, and its encoder_model is not beside it.")
        if "logits" in main.outputs:
            return "encoder-decoder" if self.layout.encoder else "decoder"
        if not set(STATES) & set(main.outputs):
            raise HarnessError(f"{path} gives {', '.join(main.outputs)}, and neither logits nor last_hidden_state.")
        return "encoder"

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
