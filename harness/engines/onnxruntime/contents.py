"""What an export's own files decide."""

from harness.engines.onnxruntime.graphs import DYNAMIC_INT8, FLOAT16, FLOAT32, Graph, initializers, read_graph
from harness.engines.onnxruntime.layout import Layout
from harness.protocol import Loaded
from harness.support.errors import HarnessError
from harness.support.files import read_json

STATES = ("last_hidden_state", "token_embeddings")


def graphs_of(layout: Layout) -> list[Graph]:
    return [read_graph(path) for path in layout.graphs]


def task_of(layout: Layout) -> str:
    main = read_graph(layout.main)
    if any("input_ids" not in graph.inputs for graph in graphs_of(layout)):
        raise HarnessError(f"{layout.graphs[0]} takes no input_ids, and ONNX Runtime is checked only on text models.")
    if "encoder_hidden_states" in main.inputs and not layout.encoder:
        raise HarnessError(
            f"{layout.main} is the decoder of an encoder-decoder, and its encoder_model is not beside it."
        )
    if set(STATES) & set(main.outputs) and "logits" not in main.outputs:
        return "encoder"
    if "logits" not in main.outputs:
        raise HarnessError(f"{layout.main} gives {', '.join(main.outputs)}, and neither logits nor last_hidden_state.")
    return "encoder-decoder" if layout.encoder else "decoder"


def production_dtype(layout: Layout) -> str:
    schemes = {graph.scheme for graph in graphs_of(layout)}
    if schemes <= {FLOAT32, FLOAT16}:
        return FLOAT16 if FLOAT16 in schemes else FLOAT32
    return "int8"


def runs_exactly(layout: Layout) -> bool:
    """A float16 graph has its constants rounded too, such as a norm's epsilon, so widening it would not do."""
    return all(graph.scheme in (FLOAT32, DYNAMIC_INT8) for graph in graphs_of(layout))


def matrix_sizes(layout: Layout) -> set[int]:
    return {size for x in initializers(read_graph(layout.main).model).values() if len(x.dims) == 2 for size in x.dims}


def contents(layout: Layout) -> Loaded:
    names = {DYNAMIC_INT8: "int8"}
    declared = read_json(file) if (file := layout.beside("generation_config.json")) else {}
    ends = declared.get("eos_token_id")
    special = {"end": ends[0] if isinstance(ends, list) and ends else ends}
    if layout.encoder:
        special["start"] = declared.get("decoder_start_token_id")
    size = sum(file.stat().st_size for graph in graphs_of(layout) for file in graph.files)
    return Loaded(
        computed="",
        stored=sorted({names.get(graph.scheme, graph.scheme) for graph in graphs_of(layout)}),
        rank_bytes=size,
        whole_bytes=size,
        vocabulary=_vocabulary(layout),
        special_ids={role: token for role, token in special.items() if isinstance(token, int)},
    )


def _vocabulary(layout: Layout) -> list[str]:
    if not (file := layout.beside("tokenizer.json")):
        return []
    tokenizer = read_json(file)
    try:
        known = tokenizer["model"]["vocab"]
        ids = known if isinstance(known, dict) else {piece: index for index, (piece, _) in enumerate(known)}
        ids |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    except (LookupError, TypeError) as error:
        raise HarnessError(f"{file} is not a tokenizer. Copy it again, or remove it.") from error
    return sorted(ids, key=ids.__getitem__)
